package main

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"strings"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A header begins each message: iSER's (RFC 7145), then iSCSI's (RFC 7143).
type header struct {
	Kind uint8
	_    [27]byte // the keys and addresses of a SCSI command's data

	Opcode, Flags uint8
	_             [2]byte
	Len           uint32  // of the text that follows
	Session       [8]byte // in a login; otherwise the logical unit
	Task          uint32
	Transfer      uint32 // in a text exchange
	// Sequence is the sender's own number, and Expected the next of the peer's.
	Sequence, Expected uint32
	_                  [4]byte
	Status             uint16 // of a login
	_                  [10]byte
}

const (
	headerLen = 76
	// maxText is iSCSI's default for the text in one message.
	maxText = 8192
	// maxAnswer bounds an answer that takes many messages.
	maxAnswer = 16 << 20

	kindControl = 0x10

	opLogin, opText, opLogout = 0x03, 0x04, 0x06
	immediate, response       = 0x40, 0x20 // added to an opcode

	flagFinal = 0x80 // in a login: go on to the next stage
	// The stages of a login.
	operational, fullFeature = 1, 3

	noTransfer = 0xffffffff
)

// A session is a discovery session, with one request at a time.
type session struct {
	ep *conn.Endpoint
	// command is the number of the next command, and status of the next response.
	command, status uint32
}

func dial(ctx context.Context, d *conn.Dialer, network, address string) (*session, error) {
	// This end needs addresses that are not zero-based, and no invalidation.
	const noZeroBase, noInvalidate = 0x80, 0x40
	ep, err := d.DialEndpoint(ctx, network, address, conn.EndpointConfig{
		PrivateData:  []byte{noZeroBase | noInvalidate, 0, 0, 0},
		ReceiveDepth: 4, ReceiveSize: headerLen + maxText,
	})
	return &session{ep: ep, command: 1}, err
}

func (h header) encode(text string) [][]byte {
	h.Kind, h.Len = kindControl, uint32(len(text))
	b, _ := binary.Append(nil, binary.BigEndian, h) // its size is fixed
	return [][]byte{b, []byte(text), make([]byte, -len(text)&3)}
}

func decode(message []byte) (h header, text string, err error) {
	n, err := binary.Decode(message, binary.BigEndian, &h)
	if err != nil || h.Kind&0xf0 != kindControl || int64(h.Len) > int64(len(message)-n) {
		return h, "", fmt.Errorf("the target sent %d bytes that are no iSCSI message", len(message))
	}
	return h, string(message[n:][:h.Len]), nil
}

// exchange sends a request with the given pairs, and returns the response.
func (s *session) exchange(ctx context.Context, request header, pairs ...string) (h header, text string, err error) {
	for _, pair := range pairs {
		text += pair + "\x00"
	}
	request.Sequence, request.Expected = s.command, s.status
	// If the target answers and disconnects quickly enough, siw fails the Send.
	if err := s.ep.Send(ctx, request.encode(text)...); err != nil && !errors.Is(err, conn.ErrDisconnected) {
		return h, "", err
	}
	message := make([]byte, headerLen+maxText)
	n, err := s.ep.Receive(ctx, message)
	if err == nil {
		h, text, err = decode(message[:n])
	}
	if want := request.Opcode&^immediate | response; err == nil && (h.Opcode&0x3f != want || h.Task != request.Task) {
		err = fmt.Errorf("the target answered with opcode %#x in place of %#x, for task %d", h.Opcode, want, h.Task)
	}
	s.command, s.status = h.Expected, h.Sequence+1
	return h, text, err
}

func (s *session) logIn(ctx context.Context, name string) error {
	request := header{Opcode: opLogin | immediate, Flags: flagFinal | operational<<2 | fullFeature}
	request.Session[0] = 0x80 // a random identifier follows
	rand.Read(request.Session[1:4])
	pairs := []string{
		"InitiatorName=" + name, "SessionType=Discovery", "RDMAExtensions=Yes",
		fmt.Sprint("InitiatorRecvDataSegmentLength=", maxText), fmt.Sprint("TargetRecvDataSegmentLength=", maxText),
	}
	// The target may make offers of its own first, to which this end agrees.
	for range 8 {
		h, text, err := s.exchange(ctx, request, pairs...)
		switch {
		case err != nil:
			return err
		case h.Status != 0:
			return fmt.Errorf("the target refused the login with status %#04x", h.Status)
		case h.Flags&flagFinal != 0 && h.Flags&3 == fullFeature:
			return nil
		}
		sent := "\x00" + strings.Join(pairs, "\x00")
		pairs = nil
		for key, value := range parsePairs(text) {
			first, _, _ := strings.Cut(value, ",")
			if !strings.Contains(sent, "\x00"+key+"=") {
				pairs = append(pairs, key+"="+first)
			}
		}
	}
	return errors.New("the target does not finish the login")
}

// ask sends one pair, and collects all parts of the answer.
func (s *session) ask(ctx context.Context, pair string) (iter.Seq2[string, string], error) {
	request, pairs := header{Opcode: opText, Flags: flagFinal, Task: 1, Transfer: noTransfer}, []string{pair}
	for answer := new(strings.Builder); answer.Len() < maxAnswer; {
		h, text, err := s.exchange(ctx, request, pairs...)
		answer.WriteString(text)
		if err != nil || h.Flags&flagFinal != 0 {
			return parsePairs(answer.String()), err
		}
		request.Transfer, pairs = h.Transfer, nil
	}
	return nil, fmt.Errorf("the target's answer is over %d bytes", maxAnswer)
}

func (s *session) logOut(ctx context.Context) error {
	_, _, err := s.exchange(ctx, header{Opcode: opLogout | immediate, Flags: flagFinal, Task: 2})
	return err
}

func parsePairs(text string) iter.Seq2[string, string] {
	return func(yield func(key, value string) bool) {
		for pair := range strings.SplitSeq(text, "\x00") {
			if key, value, ok := strings.Cut(pair, "="); ok && !yield(key, value) {
				return
			}
		}
	}
}
