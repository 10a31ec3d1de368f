package stream

import (
	"bytes"
	"io"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var endings = map[string]func(*testing.T, *Conn){
	"Close": func(t *testing.T, c *Conn) { require.NoError(t, c.Close()) },
	"Abort": func(_ *testing.T, c *Conn) { c.Abort() },
}

// requireResponsive checks that deadlines and statistics work on a stream with nothing to read.
func requireResponsive(t *testing.T, c *Conn) {
	began := time.Now()
	require.NoError(t, c.SetReadDeadline(began.Add(time.Second)))
	_, err := c.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, c.SetReadDeadline(time.Time{}))
	require.Positive(t, c.Stats().Window)
	require.Equal(t, time.Second, time.Since(began))
}

func TestWorksWhileARegistrationIsBlocked(t *testing.T) {
	for name, end := range endings {
		t.Run(name, func(t *testing.T) {
			onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
				client, server := openPair(t, a, b, extensionVersion, Config{})
				defer a.domain.block(&a.domain.allocGate)()
				defer b.domain.block(&b.domain.allocGate)()

				// This asks for a window, a bounce buffer and a region to copy through.
				data := randomBytes(1 << 20)
				go client.CopyFrom(bytes.NewReader(data)) //nolint:errcheck // the reader would hang
				got := make([]byte, len(data))
				_, err := io.ReadFull(server, got)
				require.NoError(t, err)
				require.True(t, bytes.Equal(data, got))
				require.Less(t, server.Stats().Window, baseWindow)

				requireResponsive(t, client)
				requireResponsive(t, server)
				began := time.Now()
				end(t, client)
				end(t, server)
				require.NoError(t, closing.Wait(t.Context()))
				require.Less(t, time.Since(began), time.Second)
				require.Zero(t, a.domain.registered()+b.domain.registered())
			})
		})
	}
}

func TestWorksWhileADeregistrationIsBlocked(t *testing.T) {
	onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		defer a.domain.block(&a.domain.closeGate)()
		defer b.domain.block(&b.domain.closeGate)()
		transfer(t, client, server, 8<<20)
		time.Sleep(3 * idlePeriod)
		requireResponsive(t, client)
		requireResponsive(t, server)

		began := time.Now()
		server.Abort()
		require.Equal(t, server.timeout, time.Since(began), "the wait for the memory has a bound")
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, verbs.ErrPeerLost)
	})
}

// A slowCloseQP does not close until its gate does.
type slowCloseQP struct {
	*modelQP
	gate chan struct{}
}

func (q slowCloseQP) Close() error {
	<-q.gate
	return q.modelQP.Close()
}

func TestMemoryOutlastsAQueuePairThatClosesSlowly(t *testing.T) {
	onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
		gate := make(chan struct{})
		client, _ := openPair(t, slowCloseQP{a, gate}, b, extensionVersion, Config{})
		go client.Abort()
		synctest.Wait()
		require.Zero(t, client.Stats().BytesSent)
		_, err := client.Read(make([]byte, 1))
		require.Error(t, err)
		synctest.Wait()
		require.Positive(t, a.domain.registered())
		close(gate)
		synctest.Wait()
		require.Zero(t, a.domain.registered())
	})
}

func TestWindowOnADeviceGrowsInThreeRegistrations(t *testing.T) {
	onModel(t, models["infiniband"], 1, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		before := b.domain.allocs
		transfer(t, client, server, 8<<20)
		require.Equal(t, DefaultMaxWindow, server.Stats().Window)
		require.Equal(t, 3, b.domain.allocs-before)
	})
}

func TestIdleMemoryWhereLockableMemoryIsLimited(t *testing.T) {
	for _, name := range []string{"infiniband", "iwarp"} {
		caps := models[name]
		caps.MemoryLimit = 8 << 20
		onModel(t, caps, 1, func(t *testing.T, a, b *modelQP) {
			client, server := openPair(t, a, b, extensionVersion, Config{})
			transfer(t, client, server, 1<<20)
			time.Sleep(3 * idlePeriod)
			const page = 4 << 10
			require.Equal(t, IdleMemory, (a.domain.registered()+page-1)/page*page)
		})
	}
}
