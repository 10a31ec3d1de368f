// Package rstream is the other end for librdmacm's rstream program, in a run
// of one size.
//
// The ends first exchange 16 bytes, the client's first. Then, in each iteration,
// the client sends its messages and the server sends as many. To be verified,
// byte n of each direction's stream is n modulo 256.
package rstream

import (
	"bytes"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strconv"
	"time"
)

// A Test is what both ends of a run must agree on.
type Test struct {
	// Size is the bytes in a message. Verification cannot detect a lost message
	// if it is a multiple of 256.
	Size int
	// Count is the messages that each end sends in one iteration.
	Count      int
	Iterations int
	Verify     bool
	// Spin has rstream poll, as it does by default, and not block.
	Spin bool
}

// ServerCommand returns the shell line for an rstream that listens on addr.
func (t Test) ServerCommand(addr netip.AddrPort) string { return t.command("-b", addr) }

// ClientCommand returns the shell line for an rstream that dials addr.
func (t Test) ClientCommand(addr netip.AddrPort) string { return t.command("-s", addr) }

func (t Test) command(flag string, addr netip.AddrPort) string {
	line := fmt.Sprintf("stdbuf -oL rstream %s %v -p %d -S %d -C %d -I %d",
		flag, addr.Addr(), addr.Port(), t.Size, t.Count, t.Iterations)
	if t.Verify {
		line += " -T v"
	}
	if !t.Spin {
		line += " -T b"
	}
	return line
}

var result = regexp.MustCompile(`(?m)^custom .* ([\d.]+)$`)

// Elapsed returns the time for all iterations from rstream's output. rstream
// prints it only after it has received and verified everything.
func (t Test) Elapsed(output string) (time.Duration, error) {
	m := result.FindStringSubmatch(output)
	if m == nil {
		return 0, fmt.Errorf("rstream printed no result: %q", output)
	}
	perMessage, err := strconv.ParseFloat(m[1], 64)
	return time.Duration(perMessage * float64(2*t.Count*t.Iterations) * float64(time.Microsecond)), err
}

// Client plays the end that dialed, and returns the time for all iterations.
func (t Test) Client(c io.ReadWriter) (time.Duration, error) {
	p := t.newPeer(c)
	return t.play(p.send, p.receive)
}

// Server plays the end that accepted, and returns the time for all iterations.
func (t Test) Server(c io.ReadWriter) (time.Duration, error) {
	p := t.newPeer(c)
	return t.play(p.receive, p.send)
}

const greeting = 16

func (t Test) play(halves ...func(size int) error) (time.Duration, error) {
	iterate := func(size, count int) error {
		for _, half := range halves {
			for range count {
				if err := half(size); err != nil {
					return err
				}
			}
		}
		return nil
	}
	err := iterate(greeting, 1)
	began := time.Now()
	for i := 0; i < t.Iterations && err == nil; i++ {
		err = iterate(t.Size, t.Count)
	}
	return time.Since(began), err
}

type peer struct {
	conn           io.ReadWriter
	verify         bool
	ramp, buf      []byte // every message is a slice of ramp
	sent, received int
}

func (t Test) newPeer(c io.ReadWriter) *peer {
	size := max(t.Size, greeting)
	p := &peer{conn: c, verify: t.Verify, ramp: make([]byte, size+256), buf: make([]byte, size)}
	for i := range p.ramp {
		p.ramp[i] = byte(i)
	}
	return p
}

func (p *peer) send(size int) error {
	if _, err := p.conn.Write(p.ramp[p.sent%256:][:size]); err != nil {
		return fmt.Errorf("sending at byte %d: %w", p.sent, err)
	}
	p.sent += size
	return nil
}

func (p *peer) receive(size int) error {
	if n, err := io.ReadFull(p.conn, p.buf[:size]); err != nil {
		return fmt.Errorf("receiving at byte %d: %w", p.received+n, err)
	}
	if p.verify && !bytes.Equal(p.buf[:size], p.ramp[p.received%256:][:size]) {
		return fmt.Errorf("wrong data in the message at byte %d", p.received)
	}
	p.received += size
	return nil
}
