package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/conn"
)

// queueSize is the number of entries in the admin queue.
const queueSize = 32

// All of NVMe's numbers are little-endian.
var le = binary.LittleEndian

// A hello is the private data that asks for a queue.
type hello struct {
	Format, Queue uint16
	// SendSize counts from 0.
	ReceiveSize, SendSize uint16
	_                     [24]byte
}

// A command is what the host sends. Words are its double words 10 to 15.
type command struct {
	Opcode, Flags uint8
	ID            uint16
	Subtype       uint8 // of a Fabrics command
	_             [19]byte
	Data          descriptor
	Words         [6]uint32
}

// A descriptor tells the controller where to read or write a command's data.
type descriptor struct {
	Addr uint64
	Len  [3]byte
	Key  uint32
	Type uint8
}

const (
	flagDescriptors = 0x40
	typeKeyed       = 0x40
	typeInvalidate  = 0x0f // the response revokes the key
)

// A response ends a command.
type response struct {
	Result     uint64
	_          [4]byte
	ID, Status uint16
}

const responseLen = 16

// An adminQueue runs one command at a time.
type adminQueue struct {
	ep     *conn.Endpoint
	lastID uint16
	// invalidated counts the keys that the controller has revoked.
	invalidated int
}

func openAdminQueue(ctx context.Context, d *conn.Dialer, network, address string) (*adminQueue, error) {
	ep, err := d.DialEndpoint(ctx, network, address, conn.EndpointConfig{
		PrivateData:  encode(hello{ReceiveSize: queueSize, SendSize: queueSize - 1}),
		ReceiveDepth: queueSize, ReceiveSize: responseLen,
	})
	refusal, ok := errors.AsType[*conn.RejectError](err)
	if ok && errors.Is(err, conn.ErrRejected) && len(refusal.Data) >= 4 {
		err = fmt.Errorf("%w: NVMe transport status %d", err, le.Uint16(refusal.Data[2:]))
	}
	if err != nil {
		return nil, err
	}
	return &adminQueue{ep: ep}, nil
}

func encode[T hello | command | response | connectData | logHeader | logEntry](v T) []byte {
	b, _ := binary.Append(nil, le, v) // these types have fixed sizes
	return b
}

// run runs c. The controller has the given rights to data until the command ends.
func (q *adminQueue) run(ctx context.Context, c command, data []byte, rights conn.Rights) (result uint64, err error) {
	q.lastID++
	c.ID, c.Flags, c.Data.Type = q.lastID, flagDescriptors, typeKeyed
	if len(data) > 0 {
		x, exposeErr := q.ep.Expose(data, rights)
		if exposeErr != nil {
			return 0, exposeErr
		}
		defer func() { err = errors.Join(err, x.Revoke()) }()
		c.Data.Addr, c.Data.Key = x.Remote().Addr, x.Remote().Key
		copy(c.Data.Len[:], le.AppendUint32(nil, uint32(len(data))))
		if q.ep.Limits().Invalidate {
			c.Data.Type |= typeInvalidate
		}
	}
	if err := q.ep.Send(ctx, encode(c)); err != nil {
		return 0, err
	}

	var message [responseLen]byte
	got, err := q.ep.Do(ctx, conn.Work{Op: conn.OpReceive, Buf: message[:]})
	if err != nil {
		return 0, err
	}
	if got.Invalidated != 0 && got.Invalidated == c.Data.Key {
		q.invalidated++
	}
	var r response
	if _, err := binary.Decode(message[:got.Len], le, &r); err != nil || r.ID != c.ID {
		return 0, fmt.Errorf("%x is no response to command %d", message[:got.Len], c.ID)
	}
	if status := r.Status >> 1 & 0x7ff; status != 0 {
		return 0, fmt.Errorf("the controller answered command %#02x with status %#x", c.Opcode, status)
	}
	return r.Result, nil
}
