// Package bench measures connections against each other: it has the two ends of
// the measurements, and takes them in turns so that their ratios are fair.
package bench

import (
	"encoding/binary"
	"fmt"
	"io"
	"time"
)

// A client opens each test with a request: the magic, a kind and a size. The
// test is then a run of blocks of that size, of which the last begins with
// lastBlock, and ends with the processor time that the server used.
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
)

func request(k kind, size int) []byte {
	return binary.BigEndian.AppendUint32(append([]byte(magic), byte(k)), uint32(size))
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
	k, n := kind(b[len(magic)]), binary.BigEndian.Uint32(b[len(magic)+1:])
	if string(b[:len(magic)]) != magic || k < kindPorts || k > kindSink || n == 0 || n > MaxSize {
		return 0, 0, fmt.Errorf("%q is not a request of this version's bench", b)
	}
	return k, int(n), nil
}

// Ports are where a server's other listeners are, on the address of its stream
// listener.
type Ports struct {
	TCP, Endpoint uint16
}

// AskPorts asks the server at the other end of c for its Ports.
func AskPorts(c io.ReadWriter) (p Ports, err error) {
	if err = writeRequest(c, kindPorts, 1); err == nil {
		err = binary.Read(c, binary.BigEndian, &p)
	}
	return p, err
}

func readDuration(r io.Reader) (d time.Duration, err error) {
	err = binary.Read(r, binary.BigEndian, &d)
	return d, err
}
