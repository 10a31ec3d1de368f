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

// A fed link gives what the test has put in it, and swallows what is sent. Its
// connection's lock guards it.
type fed struct {
	bytes.Buffer
	arrived int64
}

func (f *fed) Received() (int64, error)         { return f.arrived, nil }
func (f *fed) WriteSpace() int                  { return pageSize }
func (f *fed) TryWrite(head, body []byte) int   { return len(head) + len(body) }
func (f *fed) SetObserver(func())               {}
func (f *fed) PlacesDirectly() bool             { return false }
func (f *fed) WaitEvent(*stream.DirectRead) int { return 0 }
func (f *fed) InterruptWait()                   {}
func (f *fed) Abort()                           {}
func (f *fed) Info() verbs.Info                 { return verbs.Info{} }

// FuzzFrames feeds two paths by turns, with reads in between. What is read has to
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
		inputs, links := [][]byte{first, second}, []*fed{{}, {}}
		c.mu.Lock()
		c.attachMayUnlock(&c.slots[0], links[0], 0, nil)
		c.attachMayUnlock(&c.slots[1], links[1], 0, nil)
		c.mu.Unlock()
		_, err := c.Write([]byte("something to acknowledge"))
		require.NoError(t, err)

		var got []byte
		read := func(most int) {
			c.mu.Lock()
			ready := c.in.read < c.in.received || c.slots[0].subflow != nil && c.slots[0].subflow.deferred
			c.mu.Unlock()
			if b := make([]byte, most); ready {
				require.NoError(t, c.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
				n, _ := c.Read(b)
				got = append(got, b[:n]...)
			}
		}
		for i := 0; len(inputs[0])+len(inputs[1]) > 0; i ^= 1 {
			n := min(len(inputs[i]), int(step)+1)
			c.mu.Lock()
			links[i].Write(inputs[i][:n])
			links[i].arrived, inputs[i] = links[i].arrived+int64(n), inputs[i][n:]
			if p := c.slots[i].subflow; p != nil {
				c.serveMayUnlock(p)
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

// FuzzJoin changes a good token, which only the unchanged one may survive, once.
func FuzzJoin(f *testing.F) {
	f.Add([]byte{1, 1, 2, 0}, []byte{}, uint8(1), uint32(1))
	f.Add([]byte{9, 0, 8, 7}, []byte{0, 0, 0, 0, 1}, uint8(7), uint32(1<<32-1))
	f.Add([]byte{1, 0, 9, 0}, []byte{}, uint8(8), uint32(0))
	f.Fuzz(func(t *testing.T, offered, change []byte, index uint8, number uint32) {
		offer := stream.Extension{Kind: kindOpen}
		copy(offer.Token[:], offered)
		terms, ok := parseTerms(offer)
		if !ok {
			return
		}
		require.LessOrEqual(t, terms.paths, MaxPaths)
		var table Table
		c, _ := table.add(terms, offer.Token, Config{Timeout: time.Hour})
		defer c.Abort()

		good := c.secret.joinToken(int(index), number)
		request := stream.Extension{Kind: kindJoin, Token: good}
		for i := range min(len(change), len(good)) {
			request.Token[i] ^= change[i]
		}
		_, err := table.Admit(request)
		require.Equal(t, request.Token == good && int(index) < terms.paths && number > 0, err == nil)
		_, err = table.Admit(request)
		require.ErrorIs(t, err, stream.ErrJoin)
	})
}
