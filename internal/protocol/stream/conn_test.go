package stream

import (
	"bytes"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Every way of writing and reading, with pauses long enough for windows to
// spill, grow and be taken back in mid-stream.
func TestRandomTraffic(t *testing.T) {
	pause := func(rng *rand.Rand) {
		if rng.IntN(8) == 0 {
			time.Sleep([]time.Duration{time.Millisecond, 20 * time.Millisecond, idlePeriod, 2 * idlePeriod}[rng.IntN(4)])
		}
	}
	write := func(t *testing.T, c *Conn, data []byte, rng *rand.Rand) {
		for len(data) > 0 {
			piece := data[:min(len(data), 1+rng.IntN(1<<rng.IntN(20)))]
			data = data[len(piece):]
			var err error
			switch cut := rng.IntN(len(piece)); rng.IntN(4) {
			case 3:
				for short := range slices.Chunk(piece, 1+len(piece)/200) {
					_, err = c.Write(short)
					assert.NoError(t, err)
				}
			case 0:
				_, err = c.Write(piece)
			case 1:
				_, err = c.WriteBuffers([][]byte{piece[:cut/2], piece[cut/2 : cut], nil, piece[cut:]})
			default:
				_, _, err = c.CopyFrom(iotest.HalfReader(bytes.NewReader(piece)))
			}
			assert.NoError(t, err)
			pause(rng)
		}
		assert.NoError(t, c.CloseWrite())
	}
	read := func(t *testing.T, c *Conn, want []byte, rng *rand.Rand) {
		var got bytes.Buffer
		buf := make([]byte, 1<<19)
		for got.Len() < len(want)*3/4 {
			n, err := c.Read(buf[:1+rng.IntN(1<<rng.IntN(20))])
			got.Write(buf[:n])
			if !assert.NoError(t, err) {
				return
			}
			pause(rng)
		}
		_, readErr, _ := c.CopyTo(&got)
		assert.NoError(t, readErr)
		assert.True(t, bytes.Equal(want, got.Bytes()), "got %d bytes", got.Len())
	}
	data := randomBytes(1500_000)
	for name, caps := range models {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(max(testsize.Count(8), 2)) { // one with a delay, and one without
				onModel(t, caps, seed, func(t *testing.T, a, b *modelQP) {
					a.wire.shape(time.Duration(seed%2)*10*time.Millisecond, 0)
					client, server := openPair(t, a, b, extensionVersion, Config{})
					done := make(chan struct{})
					for i, c := range []*Conn{client, server} {
						for j, run := range []func(*testing.T, *Conn, []byte, *rand.Rand){write, read} {
							go func() {
								run(t, c, data, rand.New(rand.NewPCG(seed, uint64(2*i+j))))
								done <- struct{}{}
							}()
						}
					}
					for range 4 {
						<-done
					}
					require.NoError(t, client.Close())
					require.NoError(t, server.Close())
					require.NoError(t, closing.Wait(t.Context()))
				})
			}
		})
	}
}

func TestVanishedPeerIsNotEOF(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		_, err := client.Write([]byte("last words"))
		require.NoError(t, err)
		time.Sleep(time.Second)
		client.Abort()
		time.Sleep(time.Second)
		require.Zero(t, b.domain.registered(), "memory is freed without waiting for Close")

		got, err := io.ReadAll(server)
		require.Equal(t, "last words", string(got))
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		_, err = server.Write(got)
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.NoError(t, server.Close(), "nothing that it wrote was lost")
	})
}

// A peer whose device is removed can lose its memory before its queue pair.
func TestRefusedAccessIsALostPeer(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, _ := openPair(t, a, b, extensionVersion, Config{})
		a.wire.Lock()
		a.end(verbs.ErrAccess)
		a.wire.Unlock()
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.ErrorIs(t, err, verbs.ErrAccess)
	})
}
