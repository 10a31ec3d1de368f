package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

const (
	opGetLogPage = 0x02
	opFabrics    = 0x7f

	subtypeSet, subtypeConnect, subtypeGet = 0, 1, 4

	// The properties, and their bits.
	configuration, enable = 0x14, 1
	status, ready, fatal  = 0x1c, 1, 2

	discoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"
	maxNQN       = 223
	discoveryLog = 0x70

	// The log's header and its entries are all recordLen long.
	recordLen  = 1024
	maxEntries = 1 << 14
	// maxTransfer is a size that every controller takes.
	maxTransfer = 4096
)

type connectData struct {
	HostID          [16]byte
	Controller      uint16
	_               [238]byte
	Subsystem, Host [256]byte
	_               [256]byte
}

type logHeader struct {
	Generation, Entries uint64
	_                   [1008]byte
}

type logEntry struct {
	Transport, Family, Kind uint8
	_                       [29]byte
	Service                 [32]byte
	_                       [192]byte
	NQN, Address            [256]byte
	_                       [256]byte
}

// text returns a field without its padding.
func text(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return string(bytes.TrimRight(field, " "))
}

// discover reads the discovery log as the host with the given name.
func (q *adminQueue) discover(ctx context.Context, name string) ([]logEntry, error) {
	if err := q.connect(ctx, name); err != nil {
		return nil, err
	}
	if err := q.enable(ctx); err != nil {
		return nil, err
	}
	// The log is read in pieces, and again if it has changed meanwhile.
	for range 10 {
		before, err := q.readHeader(ctx)
		if err != nil {
			return nil, err
		}
		records, err := q.readLog(ctx, recordLen, int(before.Entries)*recordLen)
		if err != nil {
			return nil, err
		}
		if after, err := q.readHeader(ctx); err != nil {
			return nil, err
		} else if after.Generation == before.Generation {
			entries := make([]logEntry, before.Entries)
			return entries, binary.Read(bytes.NewReader(records), le, entries)
		}
	}
	return nil, errors.New("the discovery log keeps changing")
}

func (q *adminQueue) connect(ctx context.Context, name string) error {
	data := connectData{Controller: 0xffff} // any
	id := data.HostID[:]
	rand.Read(id)
	if name == "" {
		name = fmt.Sprintf("nqn.2014-08.org.nvmexpress:uuid:%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
	} else if len(name) > maxNQN {
		return fmt.Errorf("an NQN has at most %d bytes", maxNQN)
	}
	copy(data.Subsystem[:], discoveryNQN)
	copy(data.Host[:], name)
	c := command{Opcode: opFabrics, Subtype: subtypeConnect, Words: [6]uint32{1: queueSize - 1}}
	_, err := q.run(ctx, c, encode(data), conn.RemoteRead)
	return err
}

func (q *adminQueue) enable(ctx context.Context) error {
	set := command{Opcode: opFabrics, Subtype: subtypeSet, Words: [6]uint32{1: configuration, 2: enable}}
	_, err := q.run(ctx, set, nil, 0)
	for ; err == nil; time.Sleep(10 * time.Millisecond) {
		var state uint64
		state, err = q.run(ctx, command{Opcode: opFabrics, Subtype: subtypeGet, Words: [6]uint32{1: status}}, nil, 0)
		if state&fatal != 0 {
			return errors.New("the controller failed to start")
		} else if state&ready != 0 {
			break
		}
	}
	return err
}

func (q *adminQueue) readHeader(ctx context.Context) (h logHeader, err error) {
	record, err := q.readLog(ctx, 0, recordLen)
	if err == nil {
		_, err = binary.Decode(record, le, &h)
	}
	if err == nil && h.Entries > maxEntries {
		err = fmt.Errorf("the discovery log has %d entries, and the limit is %d", h.Entries, maxEntries)
	}
	return h, err
}

func (q *adminQueue) readLog(ctx context.Context, offset, n int) ([]byte, error) {
	data := make([]byte, n)
	for piece := range slices.Chunk(data, maxTransfer) {
		lastWord := uint32(len(piece)/4 - 1)
		c := command{Opcode: opGetLogPage, Words: [6]uint32{0: lastWord<<16 | discoveryLog, 2: uint32(offset)}}
		if _, err := q.run(ctx, c, piece, conn.RemoteWrite); err != nil {
			return nil, err
		}
		offset += len(piece)
	}
	return data, nil
}
