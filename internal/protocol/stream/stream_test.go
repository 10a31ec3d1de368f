package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

// onModels runs test under virtual time on each kind of device, and checks that
// all memory is given back afterwards.
func onModels(t *testing.T, test func(t *testing.T, a, b *modelQP)) {
	for name, caps := range models {
		t.Run(name, func(t *testing.T) { onModel(t, caps, 1, test) })
	}
}

func onModel(t *testing.T, caps verbs.Caps, seed uint64, test func(t *testing.T, a, b *modelQP)) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newModelPair(t, caps, seed)
		t.Cleanup(func() {
			synctest.Wait()
			require.Zero(t, a.domain.registered()+b.domain.registered(), "registered memory")
			for _, budget := range []*budget{&heapBudget, &pinnedBudget} {
				require.Zero(t, budget.used.Load(), "budget")
				require.Zero(t, budget.holders.Load(), "holders")
			}
		})
		test(t, a, b)
	})
}

// transfer moves n bytes, with both ends as quick as they can be.
func transfer(t *testing.T, from, to *Conn, n int) {
	data, got := noise(n), make([]byte, n)
	go func() {
		_, err := from.Write(data)
		assert.NoError(t, err)
	}()
	_, err := io.ReadFull(to, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, got))
	synctest.Wait()
}

// Every way of writing and reading, with pauses long enough for windows to
// spill, grow and be taken back in mid-stream.
func TestRandomTraffic(t *testing.T) {
	pause := func(rng *rand.Rand) {
		if rng.IntN(8) == 0 {
			time.Sleep([]time.Duration{time.Millisecond, 20 * time.Millisecond, idlePeriod, 2 * idlePeriod}[rng.IntN(4)])
		}
	}
	write := func(t *testing.T, c *Conn, data []byte, rng *rand.Rand) {
		for ; len(data) > 0; pause(rng) {
			piece := data[:min(len(data), 1+rng.IntN(1<<rng.IntN(20)))]
			data = data[len(piece):]
			var err error
			switch cut := rng.IntN(len(piece)); rng.IntN(3) {
			case 0:
				_, err = c.Write(piece)
			case 1:
				_, err = c.WriteBuffers([][]byte{piece[:cut/2], piece[cut/2 : cut], nil, piece[cut:]})
			default:
				_, _, err = c.CopyFrom(iotest.HalfReader(bytes.NewReader(piece)))
			}
			assert.NoError(t, err)
		}
		assert.NoError(t, c.CloseWrite())
	}
	read := func(t *testing.T, c *Conn, want []byte, rng *rand.Rand) {
		var got bytes.Buffer
		buf := make([]byte, 1<<19)
		for ; got.Len() < len(want)*3/4; pause(rng) {
			n, err := c.Read(buf[:1+rng.IntN(1<<rng.IntN(20))])
			if got.Write(buf[:n]); !assert.NoError(t, err) {
				return
			}
		}
		_, readErr, _ := c.CopyTo(&got)
		assert.NoError(t, readErr)
		assert.True(t, bytes.Equal(want, got.Bytes()), "got %d bytes", got.Len())
	}
	data := noise(1500_000)
	for name, caps := range models {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(8) {
				onModel(t, caps, seed, func(t *testing.T, a, b *modelQP) {
					client, server := join(t, a, b, extensionVersion, Config{})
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
				})
			}
		})
	}
}

func TestWindowGrowsAndIsTakenBack(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{MaxWindow: 1 << 20})
		base := a.domain.registered()
		require.LessOrEqual(t, base, 40<<10)
		for range 2 {
			transfer(t, client, server, 4<<20)
			require.Equal(t, 1<<20, server.Stats().Window)
			time.Sleep(3 * idlePeriod)
			require.Equal(t, base, a.domain.registered())
			require.Equal(t, base, b.domain.registered())
			require.Zero(t, heapBudget.holders.Load())
		}
	})
}

func TestWindowKeepsToItsShare(t *testing.T) {
	caps := models["infiniband"]
	caps.MemoryLimit = 4 << 20
	onModel(t, caps, 1, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		transfer(t, client, server, 8<<20)
		alone := server.Stats().Window
		require.Greater(t, alone, 128<<10)
		require.LessOrEqual(t, pinnedBudget.used.Load(), caps.MemoryLimit/2)

		pinnedBudget.holders.Add(14)
		defer pinnedBudget.holders.Add(-14)
		transfer(t, client, server, 8<<20)
		require.LessOrEqual(t, server.Stats().Window, 128<<10)
	})
}

func TestCarriesOnWithoutMoreMemory(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		a.domain.limit, b.domain.limit = a.domain.registered(), b.domain.registered()
		transfer(t, client, server, 1<<20)
		require.Less(t, server.Stats().Window, baseWindow)
	})
}

func TestAbsorbsThenBlocks(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		data := noise(1 << 20)
		for i := range 2000 {
			_, err := client.Write(data[i : i+1])
			require.NoError(t, err)
		}
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Hour)))
		n, err := client.Write(data[2000:])
		require.Equal(t, os.ErrDeadlineExceeded, err)
		require.GreaterOrEqual(t, 2000+n, absorb)
		require.Less(t, 2000+n, absorb+2*baseWindow)
		require.Positive(t, client.Stats().WriteStalls)

		require.NoError(t, client.Close())
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data[:2000+n], got))
	})
}

func TestVanishedPeerIsNotEOF(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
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
		client, _ := join(t, a, b, extensionVersion, Config{})
		a.wire.Lock()
		a.end(verbs.ErrAccess)
		a.wire.Unlock()
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.ErrorIs(t, err, verbs.ErrAccess)
	})
}

func TestCloseIsBounded(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, _ := join(t, a, b, extensionVersion, Config{Options: verbs.Options{FailureTimeout: 3 * time.Second}})
		a.wire.sever()
		_, err := client.Write([]byte("lost"))
		require.NoError(t, err)
		start := time.Now()
		require.ErrorIs(t, client.Close(), verbs.ErrPeerLost)
		require.Equal(t, 3*time.Second, time.Since(start))
	})
}

// Close must neither wait for the writer that CopyTo is calling, nor free what
// that writer is looking at.
func TestCloseDuringCopyTo(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		_, err := client.Write([]byte("held"))
		require.NoError(t, err)
		r, w := io.Pipe()
		go server.CopyTo(w) //nolint:errcheck // it ends with the stream
		time.Sleep(time.Second)
		require.NoError(t, server.Close())
		got := make([]byte, 4)
		_, err = io.ReadFull(r, got)
		require.NoError(t, err)
		require.Equal(t, "held", string(got))
	})
}

func TestCopyKeepsErrorsApart(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		broken := errors.New("broken")
		n, readErr, writeErr := client.CopyFrom(io.MultiReader(bytes.NewReader(noise(10)), iotest.ErrReader(broken)))
		require.Equal(t, []any{int64(10), broken, nil}, []any{n, readErr, writeErr})

		r, w := io.Pipe()
		r.CloseWithError(broken)
		n, readErr, writeErr = server.CopyTo(w)
		require.Equal(t, []any{int64(0), nil, broken}, []any{n, readErr, writeErr})
		_, err := io.ReadFull(server, make([]byte, 10))
		require.NoError(t, err, "what the writer refused is still there")
	})
}

func TestCommit(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		start := time.Now()
		require.ErrorIs(t, server.AwaitCommit(background), verbs.ErrPeerLost)
		require.Equal(t, 10*time.Second, time.Since(start))
		require.NoError(t, client.Commit())
		require.NoError(t, server.AwaitCommit(background))
	})
}

func TestBadMessages(t *testing.T) {
	for name, words := range map[string][]word{
		"reserved opcode":    {1 << 29},
		"count past buffer":  {opData | baseWindow},
		"data after the end": {opControl | word(controlShutdown), opData | 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, peer := meetRaw(t, models["infiniband"], stockHello)
				peer.say(words...)
				time.Sleep(time.Second)
				_, err := c.Write([]byte{0})
				require.ErrorIs(t, err, verbs.ErrProtocol)
			})
		})
	}
}

func TestStockPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, peer := meetRaw(t, models["infiniband"], stockHello)
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(time.Second)))
		for range 8 {
			_, err := c.Write([]byte{0})
			require.NoError(t, err)
		}
		_, err := c.Write([]byte{0})
		require.Equal(t, os.ErrDeadlineExceeded, err, "half of 16 credits stay spare")
		require.Len(t, peer.heard(), 8)

		// What rsockets may send and we need not understand.
		peer.say(opLocal, opIOMap|3, opControl|1, opControl|word(controlReclaim), opData, opCredit|24)
		require.NoError(t, c.SetWriteDeadline(time.Time{}))
		_, err = c.Write([]byte{0})
		require.NoError(t, err)
		require.NoError(t, c.Commit())
		c.Abort()
		for _, w := range peer.heard() {
			require.Contains(t, []word{opData | 1, opCredit | 97, opControl | word(controlDisconnect)}, w)
		}
	})
}

func TestBigEndianPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table remoteBuffer
		c, peer := meetRaw(t, models["iwarp"], func(qp *modelQP) Hello {
			h := stockHello(qp)
			h.bigEndian, table = true, h.table
			return h
		})
		peer.write(peer.stream.first, []byte("abc"))
		require.NoError(t, peer.qp.PostSend([]verbs.SendWR{{
			Op: verbs.OpSend, Flags: verbs.Inline, Segments: []verbs.Segment{{Buf: []byte{0, 0, 0, 3}}},
		}}))
		got := make([]byte, 8)
		n, err := c.Read(got)
		require.NoError(t, err)
		require.Equal(t, "abc", string(got[:n]))

		peer.heard()
		slot, err := peer.qp.domain.Lease(table.key, table.addr+slotLen, slotLen, verbs.RemoteWrite)
		require.NoError(t, err)
		defer slot.Release()
		second := peer.stream.first
		second.addr += uint64(second.len)
		require.Equal(t, second, parseRemoteBuffer(slot.Buf, binary.BigEndian))
	})
}

// No sequence of messages may crash or hang a stream, or make it hold more than
// its limits allow.
func FuzzMessages(f *testing.F) {
	for _, immediate := range []bool{true, false} {
		f.Add(immediate, true, []byte{0, 0, 0x1f, 0xb8, 0xe0, 0, 0, 17, 0x80, 1, 0, 9, 0xe0, 0, 0, 18})
		f.Add(immediate, false, []byte{0, 0, 0, 1, 0x80, 0, 0, 0, 0xe0, 0, 0, 0})
	}
	f.Fuzz(func(t *testing.T, immediate, extended bool, script []byte) {
		caps := models["iwarp"]
		caps.Immediate = immediate
		synctest.Test(t, func(t *testing.T) {
			c, peer := meetRaw(t, caps, func(qp *modelQP) Hello {
				h := stockHello(qp)
				if extended {
					h.version = extensionVersion
				}
				return h
			})
			for i := 0; len(script) >= wordLen && i < 60; i, script = i+1, script[wordLen:] {
				if i%7 == 3 {
					peer.write(remoteBuffer{addr: peer.stream.table.addr + uint64(i%tableSlots*slotLen), key: peer.stream.table.key}, script[:min(len(script), slotLen)])
				}
				peer.say(word(binary.BigEndian.Uint32(script)))
				_ = c.SetReadDeadline(time.Now().Add(time.Duration(script[1]) * 10 * time.Millisecond))
				_, _ = c.Read(make([]byte, int(script[2])<<8))
				time.Sleep(time.Millisecond)
			}
			stats := c.Stats()
			require.LessOrEqual(t, stats.Window, DefaultMaxWindow)
			require.NoError(t, c.Close())
		})
	})
}
