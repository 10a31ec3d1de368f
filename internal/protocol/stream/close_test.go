package stream

import (
	"bytes"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Once both ends have shut down, rsockets closes without sending anything more.
func TestCloseAfterAStockPeerLeftInGoodOrder(t *testing.T) {
	for name, c := range map[string]struct {
		crossing, lost bool
	}{"in turn": {}, "crossing": {crossing: true}, "answer lost": {lost: true}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, peer := openWithRawPeer(t, models["infiniband"], plainHello)
				peer.sendWords(opControl | word(controlShutdown))
				if !c.crossing {
					_, err := io.ReadAll(s)
					require.NoError(t, err)
				}
				if c.lost {
					peer.qp.wire.cutLink()
				}
				_, err := s.Write([]byte("answer"))
				require.NoError(t, err)
				require.NoError(t, s.CloseWrite())
				time.Sleep(time.Second)
				require.NoError(t, peer.qp.Close())
				time.Sleep(time.Second)
				err = s.Close()
				if c.lost {
					require.ErrorIs(t, err, verbs.ErrPeerLost)
				} else {
					require.NoError(t, err)
				}
			})
		})
	}
}

func TestCloseFailsIfAStockPeerDiesMeanwhile(t *testing.T) {
	for _, hidden := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			caps := models["iwarp"]
			caps.Quirks.HidesLastAck = hidden
			s, peer := openWithRawPeer(t, caps, plainHello)
			peer.qp.wire.cutLink()
			_, err := s.Write([]byte("never arrives"))
			require.NoError(t, err)
			time.AfterFunc(time.Second, func() {
				peer.qp.wire.Lock()
				defer peer.qp.wire.Unlock()
				peer.qp.peer.end(verbs.ErrDisconnected)
			})
			// Close assumes delivery only on a back end that cannot see the last ack.
			err = s.Close()
			if hidden {
				require.NoError(t, err)
			} else {
				require.ErrorIs(t, err, verbs.ErrPeerLost)
			}
		})
	}
}

func TestCloseIsBounded(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, _ := openPair(t, a, b, extensionVersion, Config{Options: verbs.Options{FailureTimeout: 3 * time.Second}})
		a.wire.cutLink()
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
		client, server := openPair(t, a, b, extensionVersion, Config{})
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

func TestCloseOfAnIdleStreamReturnsAtOnce(t *testing.T) {
	for name, cut := range map[string]bool{"healthy": false, "cut off": true} {
		t.Run(name, func(t *testing.T) {
			onModels(t, func(t *testing.T, a, b *modelQP) {
				a.wire.shape(40*time.Millisecond, 0)
				client, server := openPair(t, a, b, extensionVersion, Config{})
				go client.Read(make([]byte, 1)) //nolint:errcheck // it only has to be the poller
				transfer(t, client, server, 100<<10)
				time.Sleep(100 * time.Millisecond)
				if cut {
					a.wire.cutLink()
				}
				start := time.Now()
				require.NoError(t, client.Close())
				require.Zero(t, time.Since(start))
				if !cut {
					_, err := server.Read(make([]byte, 1))
					require.Equal(t, io.EOF, err)
				}
				require.NoError(t, closing.Wait(t.Context()))
			})
		})
	}
}

func TestCloseThatInterruptsACallGivesUpOnASilentPeer(t *testing.T) {
	for name, call := range map[string]func(*Conn){
		"Read": func(c *Conn) {
			_, _ = c.Write(make([]byte, 1000))
			_, _ = c.Read(make([]byte, 1))
		},
		"Write": func(c *Conn) { _, _ = c.Write(make([]byte, 1<<20)) },
	} {
		t.Run(name, func(t *testing.T) {
			onModels(t, func(t *testing.T, a, b *modelQP) {
				client, _ := openPair(t, a, b, extensionVersion, Config{})
				a.wire.cutLink()
				go call(client)
				time.Sleep(300 * time.Millisecond)
				start := time.Now()
				require.ErrorIs(t, client.CloseWith(closing.Options{}), closing.ErrUnproven)
				require.Less(t, time.Since(start), 10*time.Millisecond)
				require.NoError(t, closing.Wait(t.Context()))
			})
		})
	}
}

func TestCloseWaitsForAsLongAsThePeerTakesData(t *testing.T) {
	const timeout = 4 * time.Second
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{Options: verbs.Options{FailureTimeout: timeout}})
		transfer(t, client, server, 2<<20)
		time.Sleep(100 * time.Millisecond)
		a.wire.shape(time.Millisecond, 400e3/8)
		data := randomBytes(500_000)
		_, err := client.Write(data)
		require.NoError(t, err)
		start := time.Now()
		require.NoError(t, client.Close())
		require.Greater(t, time.Since(start), timeout)
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
	})
}

func TestCreditsThatConfirmNothingDoNotProlongClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, peer := openWithRawPeer(t, models["infiniband"], plainHello)
		c.qp.(*modelQP).wire.shape(0, 1) // the data never arrives, but words take no time
		_, err := c.Write(make([]byte, 1000))
		require.NoError(t, err)
		for i := range 60 {
			time.AfterFunc(time.Duration(i)*time.Second/2, func() { peer.sendWords(opCredit | word(100+i)) })
		}
		start := time.Now()
		require.ErrorIs(t, c.Close(), verbs.ErrPeerLost)
		require.Less(t, time.Since(start), c.timeout+time.Second)
	})
}

// rsockets closes its queue pair as soon as it has the end of the stream, and its device
// then acknowledges nothing more.
func TestCloseWhenAStockPeerLeavesAtOnce(t *testing.T) {
	for name, last := range map[string]control{"Close": controlDisconnect, "CloseWrite": controlShutdown} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, peer := openWithRawPeer(t, models["infiniband"], plainHello)
				peer.qp.wire.shape(time.Millisecond, 0)
				peer.sendWords(opControl | word(controlShutdown))
				_, err := io.ReadAll(s)
				require.NoError(t, err)
				left := make(chan error, 1)
				go func() { left <- peer.closeOn(opControl | word(last)) }()

				// Only the first write after a pause asks for a completion.
				for range 2 {
					_, err = s.Write([]byte("answer"))
					require.NoError(t, err)
				}
				if last == controlShutdown {
					require.NoError(t, s.CloseWrite())
					time.Sleep(time.Second)
				}
				require.NoError(t, s.Close())
				require.NoError(t, <-left)
			})
		})
	}
}
