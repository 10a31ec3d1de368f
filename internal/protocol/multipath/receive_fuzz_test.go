package multipath

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A fakeStream gives what the test has put in it, and discards what is sent. Its
// connection's lock guards it.
type fakeStream struct {
	bytes.Buffer
	arrived int64
}

func (f *fakeStream) Received() (int64, error)         { return f.arrived, nil }
func (f *fakeStream) WriteSpace() int                  { return pageSize }
func (f *fakeStream) TryWrite(head, body []byte) int   { return len(head) + len(body) }
func (f *fakeStream) SetObserver(func())               {}
func (f *fakeStream) PlacesDirectly() bool             { return false }
func (f *fakeStream) WaitEvent(*stream.DirectRead) int { return 0 }
func (f *fakeStream) InterruptWait()                   {}
func (f *fakeStream) CatchUp()                         {}
func (f *fakeStream) Abort()                           {}
func (f *fakeStream) PortClosed() bool                 { return false }
func (f *fakeStream) Delivery() verbs.Delivery         { return verbs.Delivery{} }
func (f *fakeStream) Joining() bool                    { return false }
func (f *fakeStream) Info() verbs.Info                 { return verbs.Info{} }

// FuzzFrames feeds two subflows in turn, with reads in between. What is read has to
// be the start of the stream, each byte as some frame gave it.
func FuzzFrames(f *testing.F) {
	frame := func(h header, data string) []byte {
		h.length = uint32(len(data))
		return append(h.append(nil), data...)
	}
	f.Add(frame(header{flags: flagAnswer}, "hello"), frame(header{flags: flagEnd | flagClosed, offset: 5}, ""), uint8(200))
	f.Add(slices.Concat(frame(header{offset: 3}, "defg"), frame(header{offset: pageSize - 1}, "yz")), frame(header{}, "abcd"), uint8(7))
	f.Add(frame(header{doubts: 2, received: 3, seen: 32, window: 1 << 31}, "a"), frame(header{flags: flagReset}, ""), uint8(33))
	f.Fuzz(func(t *testing.T, first, second []byte, step uint8) {
		c := newConn(terms{paths: 2, stripe: step%2 == 0}, secret{}, Config{Timeout: time.Hour})
		defer c.Abort()
		inputs, streams := [][]byte{first, second}, []*fakeStream{{}, {}}
		c.mu.Lock()
		c.attachMayUnlock(&c.slots[0], streams[0], 0, nil)
		c.attachMayUnlock(&c.slots[1], streams[1], 0, nil)
		c.mu.Unlock()
		_, err := c.Write([]byte("something to acknowledge"))
		require.NoError(t, err)

		var got []byte
		read := func(most int) {
			c.mu.Lock()
			ready := c.in.read < c.in.received || (c.slots[0].subflow != nil && c.slots[0].subflow.deferred)
			c.mu.Unlock()
			b := make([]byte, most)
			if ready {
				require.NoError(t, c.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
				n, _ := c.Read(b)
				got = append(got, b[:n]...)
			}
		}
		for i := 0; len(inputs[0])+len(inputs[1]) > 0; i ^= 1 {
			n := min(len(inputs[i]), int(step)+1)
			c.mu.Lock()
			streams[i].Write(inputs[i][:n])
			streams[i].arrived += int64(n)
			inputs[i] = inputs[i][n:]
			if sf := c.slots[i].subflow; sf != nil {
				c.serveMayUnlock(sf)
			}
			require.LessOrEqual(t, len(c.in.buffer.pages), int(c.in.window/pageSize)+1)
			c.mu.Unlock()
			read(1 + int(step)/16)
		}
		c.mu.Lock()
		c.fail(io.ErrUnexpectedEOF)
		c.mu.Unlock()
		require.NoError(t, c.SetReadDeadline(time.Time{}))
		rest, _ := io.ReadAll(c)

		given := make(map[[2]uint64]bool)
		for _, input := range [][]byte{first, second} {
			for len(input) >= headerLen {
				h := parseHeader((*[headerLen]byte)(input))
				data := input[headerLen:][:min(int64(h.length), int64(len(input)-headerLen))]
				for i, b := range data {
					given[[2]uint64{h.offset + uint64(i), uint64(b)}] = true
				}
				input = input[headerLen+len(data):]
			}
		}
		for i, b := range append(got, rest...) {
			require.True(t, given[[2]uint64{uint64(i), uint64(b)}], "byte %d was never sent", i)
		}
	})
}
