// Package bench compares the latency and throughput of connections. It has both ends of
// each test, and runs the contenders in turns so that their ratios are fair.
//
// protocol.go has the messages. stream.go and server.go are the two ends on a stream,
// endpoint.go and endpointserver.go on an endpoint, and transfer.go and transferserver.go
// those of a transfer. sample.go times one run, compare.go schedules and summarises the
// runs, and table.go prints the results.
//
// The package has no locks. A Server has one goroutine for each client, and a test runs
// in its caller's goroutine, unless it is one of transfers.
package bench

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/transfer"
)

// A client opens each test with a request: the magic, a kind and a size. It then sends
// blocks of that size. The first byte of the last one is lastBlock. The server ends the
// test by sending the processor time that it used.
const (
	magic       = "RDB1"
	requestLen  = len(magic) + 1 + 4
	lastBlock   = 1
	durationLen = 8

	// MaxSize is the largest block.
	MaxSize = 16 << 20
)

type kind uint8

const (
	kindPorts kind = iota + 1 // no blocks: the server answers with its Ports
	kindEcho                  // the server sends each block back
	kindSink                  // the server drops each block
	kindLease                 // no blocks: the server answers with the ticket for pages of that size
	kindTime                  // no blocks: the server answers with all the processor time that it has used
)

func request(k kind, size int) []byte {
	b := append([]byte(magic), byte(k))
	return binary.BigEndian.AppendUint32(b, uint32(size))
}

func writeRequest(w io.Writer, k kind, size int) error {
	_, err := w.Write(request(k, size))
	return err
}

func readRequest(r io.Reader) (k kind, size int, err error) {
	var b [requestLen]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return 0, 0, err
	}
	k = kind(b[len(magic)])
	n := binary.BigEndian.Uint32(b[len(magic)+1:])
	if string(b[:len(magic)]) != magic || k < kindPorts || k > kindTime || n == 0 || n > MaxSize {
		return 0, 0, fmt.Errorf("%q is not a request of this version's bench", b)
	}
	return k, int(n), nil
}

// Ports are the ports of a server's other listeners, at the same address as its stream
// listener.
type Ports struct {
	TCP, Endpoint uint16
}

// AskPorts asks the server at the other end of c for its Ports.
func AskPorts(c io.ReadWriter) (p Ports, err error) {
	if err := writeRequest(c, kindPorts, 1); err != nil {
		return Ports{}, err
	}
	err = binary.Read(c, binary.BigEndian, &p)
	return p, err
}

func readDuration(r io.Reader) (d time.Duration, err error) {
	err = binary.Read(r, binary.BigEndian, &d)
	return d, err
}

// refusalPrefix begins the reason that a server gives in place of a ticket.
const refusalPrefix = "refused: "

// writeText writes the length of text, and then text.
func writeText(w io.Writer, text string) error {
	text = text[:min(len(text), math.MaxUint16)]
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(text))), text...))
	return err
}

func readTicket(r io.Reader) (transfer.Ticket, error) {
	var length uint16
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return transfer.Ticket{}, fmt.Errorf("the server sent no ticket, and may be too old for transfers: %w", err)
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(r, text); err != nil {
		return transfer.Ticket{}, err
	}
	if why, refused := strings.CutPrefix(string(text), refusalPrefix); refused {
		return transfer.Ticket{}, fmt.Errorf("the server lends no pages: %q", why)
	}
	return transfer.ParseTicket(string(text))
}
