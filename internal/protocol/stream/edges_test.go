package stream

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The window fills while a Read is there, and nothing arrives after it has left.
func TestAbsorbsAfterAShortRead(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Hour)))
		var writing sync.WaitGroup
		writing.Go(func() {
			_, err := client.Write(noise(absorb))
			assert.NoError(t, err)
		})
		r, w := io.Pipe()
		time.AfterFunc(time.Second, func() { r.Close() })
		_, _, err := server.CopyTo(w)
		require.ErrorIs(t, err, io.ErrClosedPipe)
		writing.Wait()
	})
}

func TestReadBehindAStuckCopyKeepsItsPromises(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		_, err := client.Write([]byte("x"))
		require.NoError(t, err)
		r, w := io.Pipe()
		defer r.Close()
		go server.CopyTo(w) //nolint:errcheck // it is only in the way
		time.Sleep(time.Second)

		require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Second)))
		_, err = server.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, server.SetReadDeadline(time.Time{}))
		time.AfterFunc(time.Second, server.Abort)
		_, err = server.Read(make([]byte, 1))
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestWindowOfAnOddSizeSettles(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{MaxWindow: 100_001})
		current := func() *ring {
			server.driver.Lock()
			defer server.driver.Unlock()
			return server.window.current
		}
		transfer(t, client, server, 1<<20)
		settled := current()
		transfer(t, client, server, 1<<20)
		require.Same(t, settled, current())
	})
}

func TestWindowGrownAfterTheEndIsFreed(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := join(t, a, b, extensionVersion, Config{})
		base := b.domain.registered()
		_, err := client.Write(noise(absorb))
		require.NoError(t, err)
		require.NoError(t, client.CloseWrite())
		time.Sleep(3 * idlePeriod)
		_, err = io.ReadAll(server)
		require.NoError(t, err)
		time.Sleep(3 * idlePeriod)
		require.Equal(t, base, b.domain.registered())
		require.Zero(t, heapBudget.holders.Load())
	})
}

// A spyQP shows a test each batch, while the stream is unlocked to post it.
type spyQP struct {
	*modelQP
	posting  func([]verbs.SendWR)
	unproven bool
}

func (q *spyQP) PostSend(wrs []verbs.SendWR) error {
	if q.posting != nil {
		q.posting(wrs)
	}
	return q.modelQP.PostSend(wrs)
}

func (*spyQP) ProveWith(verbs.Segment, uint64, uint32) {}
func (q *spyQP) Proves() bool                          { return !q.unproven }

func TestCopyFromSeesADeadlineThatPassedWhilePosting(t *testing.T) {
	onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
		spy := &spyQP{modelQP: a}
		client, _ := join(t, spy, b, extensionVersion, Config{})
		a.wire.sever()
		posts := 0
		spy.posting = func([]verbs.SendWR) {
			if posts++; posts == readPieces {
				require.NoError(t, client.SetWriteDeadline(time.Now()))
				_, _ = a.Poll(nil) // another goroutine's poll would take the interrupt
			}
		}
		pieces := make([]io.Reader, readPieces)
		for i := range pieces {
			pieces[i] = bytes.NewReader([]byte{0})
		}
		_, _, err := client.readInto(client.borrow(), io.MultiReader(pieces...))
		require.Equal(t, os.ErrDeadlineExceeded, err)
	})
}

// Once both ends have shut down, rsockets closes without another word.
func TestCloseAfterAStockPeerLeftInGoodOrder(t *testing.T) {
	for name, c := range map[string]struct {
		crossing, lost bool
	}{"in turn": {}, "crossing": {crossing: true}, "answer lost": {lost: true}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, peer := meetRaw(t, models["infiniband"], stockHello)
				if peer.say(opControl | word(controlShutdown)); !c.crossing {
					_, err := io.ReadAll(s)
					require.NoError(t, err)
				}
				if c.lost {
					peer.qp.wire.sever()
				}
				_, err := s.Write([]byte("answer"))
				require.NoError(t, err)
				require.NoError(t, s.CloseWrite())
				time.Sleep(time.Second)
				require.NoError(t, peer.qp.Close())
				time.Sleep(time.Second)
				if err := s.Close(); c.lost {
					require.ErrorIs(t, err, verbs.ErrPeerLost)
				} else {
					require.NoError(t, err)
				}
			})
		})
	}
}

func TestPingPostsNoRead(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		spy := &spyQP{modelQP: a}
		client, _ := join(t, spy, b, 0, Config{})
		var ops []verbs.Op
		spy.posting = func(wrs []verbs.SendWR) {
			for _, wr := range wrs {
				ops = append(ops, wr.Op)
			}
		}
		_, err := client.Ping(t.Context())
		require.NoError(t, err)
		want := []verbs.Op{verbs.OpWrite, verbs.OpFlush}
		if a.caps.Immediate {
			want = want[1:]
		}
		require.Equal(t, want, ops)

		spy.unproven = true
		_, err = client.Ping(t.Context())
		require.ErrorIs(t, err, errors.ErrUnsupported)
	})
}

func TestCloseFailsIfAStockPeerDiesMeanwhile(t *testing.T) {
	for _, hidden := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			caps := models["iwarp"]
			caps.Quirks.HidesLastAck = hidden
			s, peer := meetRaw(t, caps, stockHello)
			peer.qp.wire.sever()
			_, err := s.Write([]byte("never arrives"))
			require.NoError(t, err)
			time.AfterFunc(time.Second, func() {
				peer.qp.wire.Lock()
				defer peer.qp.wire.Unlock()
				peer.qp.peer.end(verbs.ErrDisconnected)
			})
			// Only a back end that cannot tell gives the peer the benefit of the doubt.
			if err := s.Close(); hidden {
				require.NoError(t, err)
			} else {
				require.ErrorIs(t, err, verbs.ErrPeerLost)
			}
		})
	}
}
