package stream

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// writers has each way of writing blocks of one size until the stream fails.
var writers = map[string]func(c *Conn, block []byte){
	"Write": func(c *Conn, block []byte) {
		for err := error(nil); err == nil; {
			_, err = c.Write(block)
		}
	},
	"WriteBuffers": func(c *Conn, block []byte) {
		for err := error(nil); err == nil; {
			_, err = c.WriteBuffers([][]byte{block[:8], block[8:]})
		}
	},
	"CopyFrom": func(c *Conn, block []byte) { _, _, _ = c.CopyFrom(endlessReader(len(block))) },
	"TryWrite": func(c *Conn, block []byte) {
		for err := error(nil); err == nil; _, err = c.Received() {
			if c.WriteSpace() == 0 || c.TryWrite(block[:8], block[8:]) == 0 {
				c.WaitEvent(nil)
			}
		}
	},
}

// An endlessReader returns at most so many bytes from each Read.
type endlessReader int

func (r endlessReader) Read(p []byte) (int, error) { return min(int(r), len(p)), nil }

// windowsPerRoundTrip returns the steady rate of a writer, as a part of the most that
// the window allows. The link is twice as fast as that, so sending takes time too.
func windowsPerRoundTrip(t *testing.T, a, b *modelQP, window int, write func(*Conn)) float64 {
	const roundTrip, warmUp, measured = 300 * time.Millisecond, 7, 4
	a.wire.shape(roundTrip, 2*float64(window)/roundTrip.Seconds())
	client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: window})
	go write(client)
	go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
	time.Sleep(warmUp * roundTrip)
	before := server.Stats().BytesReceived
	time.Sleep(measured * roundTrip)
	return float64(server.Stats().BytesReceived-before) / measured / float64(window)
}

func TestWritesOfAnySizeFillALongLink(t *testing.T) {
	for _, c := range []struct {
		model, writer string
		size, window  int
	}{
		{"software", "Write", 64, 1 << 20},
		{"software", "Write", 4 << 10, DefaultMaxWindow},
		{"iwarp", "Write", 1 << 20, DefaultMaxWindow},
		{"software", "WriteBuffers", 1 << 10, DefaultMaxWindow},
		{"software", "TryWrite", 1 << 10, DefaultMaxWindow},
		{"software", "CopyFrom", 1 << 10, 256 << 10},
		{"infiniband", "Write", 64, 1 << 20},
		{"infiniband", "Write", 40 << 10, DefaultMaxWindow},
		{"infiniband", "Write", 1 << 20, 16 << 20},
		{"infiniband", "TryWrite", 1 << 10, 1 << 20},
		{"infiniband", "CopyFrom", 1 << 10, 1 << 20},
		{"infiniband", "CopyFrom", 1 << 20, DefaultMaxWindow},
		{"iwarp", "Write", 1 << 10, DefaultMaxWindow},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			onModel(t, models[c.model], 1, func(t *testing.T, a, b *modelQP) {
				write := func(s *Conn) { writers[c.writer](s, make([]byte, c.size)) }
				rate := windowsPerRoundTrip(t, a, b, c.window, write)
				t.Logf("%.2f windows in each round trip", rate)
				require.Greater(t, rate, 0.8)
			})
		})
	}
}

func TestALoneWriteIsNeverHeld(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
		// With the short gap, nobody polls between the writes.
		for _, gap := range []time.Duration{100 * time.Microsecond, 100 * time.Millisecond} {
			for range 3 * RecvDepth {
				_, err := client.Write(make([]byte, 100))
				require.NoError(t, err)
				require.Zero(t, heldBytes(client), "with gaps of %v", gap)
				time.Sleep(gap)
			}
		}
	})
}

func heldBytes(c *Conn) int {
	c.driver.Lock()
	defer c.driver.Unlock()
	return c.out.held.len()
}

// writeBurst makes more writes than there are credits, and returns what it wrote.
func writeBurst(t *testing.T, c *Conn) []byte {
	data := randomBytes(10_000)
	start := time.Now()
	for piece := range slices.Chunk(data, 10) {
		_, err := c.Write(piece)
		require.NoError(t, err)
	}
	require.Zero(t, time.Since(start), "a write has waited")
	require.Positive(t, heldBytes(c))
	return data
}

func TestTheEndOfABurstDoesNotWaitForCredits(t *testing.T) {
	const roundTrip = 300 * time.Millisecond
	onModels(t, func(t *testing.T, a, b *modelQP) {
		a.wire.shape(roundTrip, 0)
		client, server := openPair(t, a, b, extensionVersion, Config{})
		start := time.Now()
		data := writeBurst(t, client)
		got := make([]byte, len(data))
		_, err := io.ReadFull(server, got)
		require.NoError(t, err)
		require.Equal(t, data, got)
		require.Less(t, time.Since(start), roundTrip/2+roundTrip/8)
	})
}

// Near the peer, credits are back long before a timer or the background poller is due.
func TestHeldDataGoesWhenCreditsReturn(t *testing.T) {
	onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		start := time.Now()
		_, err := io.ReadFull(server, writeBurst(t, client))
		require.NoError(t, err)
		require.Less(t, time.Since(start), minHoldTime)
	})
}

func TestNothingOvertakesHeldData(t *testing.T) {
	for name, end := range map[string]func(*Conn) error{
		"CloseWrite": (*Conn).CloseWrite,
		"Close":      (*Conn).Close,
		"expired deadline": func(c *Conn) error {
			_ = c.SetWriteDeadline(time.Now())
			if n, err := c.Write([]byte{1}); n != 0 || err != os.ErrDeadlineExceeded {
				return fmt.Errorf("a late write returned %d, %w", n, err)
			}
			return c.Close()
		},
		"reclaim": func(c *Conn) error {
			c.driver.Lock()
			c.handleControl(controlReclaim)
			c.flushControlMayUnlock()
			c.driver.Unlock()
			return c.Close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			onModels(t, func(t *testing.T, a, b *modelQP) {
				a.wire.shape(20*time.Millisecond, 0)
				client, server := openPair(t, a, b, extensionVersion, Config{})
				data := writeBurst(t, client)
				require.NoError(t, end(client))
				got, err := io.ReadAll(server)
				require.NoError(t, err)
				require.True(t, bytes.Equal(data, got))
			})
		})
	}
}

// A plain rsockets peer returns credits only when its application reads.
func TestHeldDataNeedsNoMoreCredit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const credits = 64
		c, peer := openWithRawPeer(t, models["infiniband"], func(qp *modelQP) Hello {
			h := plainHello(qp)
			h.credits = credits
			return h
		})
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(time.Second)))
		written := 0
		for err := error(nil); err == nil; {
			var n int
			n, err = c.Write(make([]byte, 100))
			written += n
		}
		require.Greater(t, written, 100*credits, "no writes were joined")
		require.NoError(t, c.Close())
		arrived := 0
		for _, w := range peer.receivedWords() {
			if w.op() == opData {
				arrived += int(w.value())
			}
		}
		require.Equal(t, written, arrived)
	})
}

func TestHeldDataThatIsLostIsReported(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		writeBurst(t, client)
		server.Abort()
		require.ErrorIs(t, client.Flush(t.Context()), verbs.ErrPeerLost)
		require.ErrorIs(t, client.Close(), verbs.ErrPeerLost)
	})
}
