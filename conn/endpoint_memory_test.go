package conn_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func checkProtection(t endpointTest) {
	const size, n, both = 4096, 64, conn.RemoteRead | conn.RemoteWrite
	type attempt struct {
		endpointTest
		server   *conn.Endpoint
		exposed  []byte
		exposure *conn.Exposure
		need     conn.Rights
	}
	for name, corrupt := range map[string]func(attempt, conn.Remote) conn.Remote{
		"WrongKey":   func(_ attempt, r conn.Remote) conn.Remote { return conn.Remote{Addr: r.Addr, Key: r.Key ^ 0x555500} },
		"BelowStart": func(_ attempt, r conn.Remote) conn.Remote { return r.At(-1) },
		"PastEnd":    func(_ attempt, r conn.Remote) conn.Remote { return r.At(size - n + 1) },
		"Wrapping":   func(_ attempt, r conn.Remote) conn.Remote { return conn.Remote{Addr: 1<<64 - n/2, Key: r.Key} },
		"MissingRight": func(a attempt, _ conn.Remote) conn.Remote {
			return a.expose(a.server, a.exposed, both&^a.need).Remote()
		},
		"Revoked": func(a attempt, r conn.Remote) conn.Remote {
			require.NoError(a, a.exposure.Revoke())
			require.NoError(a, a.exposure.Revoke(), "a second time")
			return r
		},
		"OtherDomain": func(a attempt, _ conn.Remote) conn.Remote {
			_, other := a.pair()
			return a.expose(other, a.exposed, both).Remote()
		},
	} {
		for op, need := range map[conn.Op]conn.Rights{conn.OpWrite: conn.RemoteWrite, conn.OpRead: conn.RemoteRead} {
			t.run(fmt.Sprint(name, "/", op), func(t endpointTest) {
				client, server := t.pair()
				// A region gives no rights to the memory around the exposure.
				memory, local := conntest.Bytes(1, 3*size), conntest.Bytes(2, n)
				_, err := server.Register(memory)
				require.NoError(t, err)
				x := t.expose(server, memory[size:2*size], both)
				require.NoError(t, client.Read(t.ctx, x.Remote().At(size-n), make([]byte, n)))

				remote := corrupt(attempt{t, server, memory[size : 2*size], x, need}, x.Remote())
				_, err = client.Do(t.ctx, conn.Work{Op: op, Buf: local, Remote: remote})
				t.requireEnded(client, err, conn.ErrAccess)
				t.requireRefuses(server, conn.ErrAccess)
				t.requireSame(conntest.Bytes(1, 3*size), memory)
				t.requireSame(conntest.Bytes(2, n), local)
			})
		}
	}
}

func checkRevokeUnderReads(t endpointTest) {
	const reads, size = 64, 128 << 10
	client, server := t.pair()
	theirs := bytes.Repeat([]byte("o"), size)
	x, mine := t.expose(server, theirs, conn.RemoteRead), t.alloc(client, reads*size)
	read := func(i int) conn.Work {
		return conn.Work{Op: conn.OpRead, Buf: mine[i*size:][:size], Remote: x.Remote()}
	}
	for i := range reads {
		require.NoError(t, client.Post(read(i)))
	}
	require.NoError(t, t.collect(client, 1)[0].Err)

	require.NoError(t, x.Revoke())
	copy(theirs, bytes.Repeat([]byte("n"), size))
	t.collect(client, reads-1)
	_, err := client.Do(t.ctx, read(0))
	t.requireEnded(client, err, conn.ErrAccess)
	require.Equal(t, -1, bytes.IndexByte(mine, 'n'), "where the new contents were seen")
}

func checkSharedDomain(t endpointTest) {
	const size = 10_000
	firstClient, first := t.pair()
	domain, err := first.ShareDomain()
	require.NoError(t, err)
	defer domain.Close()
	region, err := domain.Alloc(size)
	require.NoError(t, err)
	shared, err := domain.Expose(region.Bytes(), conn.RemoteRead|conn.RemoteWrite)
	require.NoError(t, err)
	firstOnly := t.expose(first, make([]byte, 1), conn.RemoteRead)
	require.NoError(t, firstClient.Write(t.ctx, shared.Remote(), conntest.Bytes(1, size)))
	t.sendAndReceive(firstClient, first)
	require.NoError(t, first.Close())

	// The domain's memory outlives the endpoint, and the endpoint's does not.
	joiner := conn.EndpointConfig{Domain: domain}
	client, server := t.pairWith(conn.EndpointConfig{ReceiveSize: size}, joiner)
	got := make([]byte, size)
	require.NoError(t, client.Read(t.ctx, shared.Remote(), got))
	t.requireSame(conntest.Bytes(1, size), got)
	require.NoError(t, server.Send(t.ctx, region.Bytes()))
	t.requireReceives(client, got)
	t.requireEnded(client, client.Read(t.ctx, firstOnly.Remote(), got[:1]), conn.ErrAccess)

	client, server = t.pairWith(conn.EndpointConfig{}, joiner)
	require.NoError(t, domain.Close())
	t.sendAndReceive(client, server)
	t.requireEnded(client, client.Read(t.ctx, shared.Remote(), got), conn.ErrAccess)
	t.requireSame(got, region.Bytes())
	_, err = t.Dialer.DialEndpoint(t.ctx, t.Network, t.Address, joiner)
	requireFatal(t.T, err, "dial", net.ErrClosed)
}

func TestEndpointRegistersOnlyWhatItMust(tt *testing.T) {
	const size = 50_000
	s, device := onMinimalDevice(tt, simulated(tt, simfabric.Ethernet))
	t := newEndpointTest(tt, s)
	client, server := t.pair()
	remote := t.expose(server, make([]byte, size), conn.RemoteWrite).Remote()
	memory := make([]byte, 3*size)
	region, err := client.Register(memory[size : 2*size])
	require.NoError(t, err)
	costs := func(registrations int, b []byte) {
		t.Helper()
		before, _ := device.counts()
		for range 3 {
			require.NoError(t, client.Write(t.ctx, remote, b))
		}
		after, _ := device.counts()
		require.Equal(t, registrations, after-before)
	}
	costs(0, region.Bytes())
	costs(0, region.Bytes()[size/2:])
	costs(1, memory[:4096]) // one bounce buffer, which is kept
	costs(0, memory[:100])
	_, live := device.counts()
	costs(3, memory[size-1:][:size])
	costs(3, memory[size+1:][:size])
	require.NoError(t, region.Close())
	require.NoError(t, region.Close())
	costs(3, region.Bytes())
	_, left := device.counts()
	require.Equal(t, live-1, left)

	// At the limit on locked memory a batch is refused whole, and nothing else is lost.
	device.setFull(true)
	err = client.Post(conn.Work{Op: conn.OpSend, Buf: []byte("too soon")}, conn.Work{Op: conn.OpWrite, Remote: remote, Buf: memory[:size]})
	requireFatal(tt, err, "post", conn.ErrNoMemory)
	require.ErrorContains(t, err, "work 2 of 2")
	_, err = client.Alloc(size)
	requireFatal(tt, err, "register", conn.ErrNoMemory)
	t.sendAndReceive(client, server)
}

func TestWorkOutlivesItsClosedRegion(t *testing.T) {
	withTwoHosts(t, 1, func(tt *testing.T, h *twoHosts) {
		s, device := onMinimalDevice(tt, h.Setup)
		t := newEndpointTest(tt, s)
		client, server := t.pair()
		want := conntest.Bytes(1, 10_000)
		remote := t.expose(server, want, conn.RemoteRead).Remote()
		region, err := client.Alloc(len(want))
		require.NoError(t, err)
		read := conn.Work{Op: conn.OpRead, Remote: remote, Buf: region.Bytes()}
		require.NoError(t, client.Post(read, read)) // the second waits for the first
		_, before := device.counts()
		require.NoError(t, region.Close())
		for _, c := range t.collect(client, 2) {
			require.NoError(t, c.Err)
		}
		t.requireSame(want, region.Bytes())
		_, after := device.counts()
		require.Equal(t, before-1, after)
	})
}

func TestFailedAttemptsFreeWhatPrepareMade(tt *testing.T) {
	s, device := onMinimalDevice(tt, simulated(tt, simfabric.Ethernet))
	t := newEndpointTest(tt, s)
	l, errUnready := t.listen(), errors.New("not ready")
	req, outcome := t.dial(l, conn.EndpointConfig{Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		_, err := ep.Expose(make([]byte, 10), conn.RemoteWrite)
		return nil, err
	}})
	_, err := req.Accept(t.ctx, conn.EndpointConfig{Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		t.alloc(ep, 10)
		require.ErrorContains(t, ep.Send(t.ctx), "the connection is not open")
		require.ErrorContains(t, ep.Post(conn.Work{Op: conn.OpSend}), "only receives")
		require.Zero(t, ep.Info())
		return nil, errUnready
	}})
	requireFatal(tt, err, "accept", errUnready)
	_, err = outcome()
	require.ErrorIs(t, err, conn.ErrRejected)
	_, live := device.counts()
	require.Zero(t, live)
}

func TestDelayedReadSeesNothingAfterRevoke(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		client, server := t.pair()
		theirs, got := []byte("old"), []byte("...")
		x := t.expose(server, theirs, conn.RemoteRead)
		h.a.Port(0).Link().Impair(simfabric.Faults{Delay: time.Second})
		require.NoError(t, client.Post(conn.Work{Op: conn.OpRead, Remote: x.Remote(), Buf: got}))
		time.Sleep(time.Second / 2)
		require.NoError(t, x.Revoke())
		copy(theirs, "new")
		requireFatal(t.T, t.collect(client, 1)[0].Err, "read", conn.ErrAccess)
		require.Equal(t, "...", string(got))
	})
}

// checkReadSinks reads into each kind of memory: in a region or not, short enough to be
// copied or not, and in one slice or too many.
func checkReadSinks(t endpointTest) {
	const size = 50_000
	client, server := t.pair()
	want := conntest.Bytes(1, size)
	remote := t.expose(server, want, conn.RemoteRead).Remote()
	for _, memory := range [][]byte{t.alloc(client, size), make([]byte, size)} {
		for _, n := range []int{100, size} {
			for _, bufs := range [][][]byte{{memory[:n]}, slicesOf(memory[:n], 8)} {
				clear(memory)
				require.NoError(t, client.Read(t.ctx, remote, bufs...))
				t.requireSame(want[:n], memory[:n])
			}
		}
	}
	require.NoError(t, client.Flush(t.ctx))
}

func TestReadsOnAnIWARPAdapter(tt *testing.T) {
	const size = 50_000
	s, device := onMinimalDevice(tt, simulated(tt, simfabric.Ethernet))
	device.iwarp = true
	t := newEndpointTest(tt, s)
	checkReadSinks(t)

	client, server := t.pair()
	remote := t.expose(server, make([]byte, size), conn.RemoteRead).Remote()
	memory := t.alloc(client, size)
	require.NoError(t, client.Read(t.ctx, remote, memory))
	require.Zero(t, device.bytesOpenToWrites(memory), "after the Read")
	require.NoError(t, client.Post(conn.Work{Op: conn.OpRead, Remote: remote, Buf: memory}))
	require.NoError(t, t.collect(client, 1)[0].Err)
	require.Zero(t, device.bytesOpenToWrites(memory), "after the completion")
	require.NoError(t, client.Post(conn.Work{Op: conn.OpRead, Remote: remote, Buf: memory}))
	require.Equal(t, size, device.bytesOpenToWrites(memory))
	require.NoError(t, client.Close())
	require.Zero(t, device.bytesOpenToWrites(memory), "after Close")
}

func TestInvalidMemoryArguments(tt *testing.T) {
	t := newEndpointTest(tt, simulated(tt, simfabric.Ethernet))
	ep, _ := t.pair()
	for name, call := range map[string]func() (any, error){
		"Alloc(-1)":     func() (any, error) { return ep.Alloc(-1) },
		"Alloc(0)":      func() (any, error) { return ep.Alloc(0) },
		"Register(nil)": func() (any, error) { return ep.Register(nil) },
		"Expose(nil)":   func() (any, error) { return ep.Expose(nil, conn.RemoteRead) },
		"no rights":     func() (any, error) { return ep.Expose(make([]byte, 1), 0) },
		"no work":       func() (any, error) { return ep.Do(t.ctx, conn.Work{}) },
	} {
		_, err := call()
		require.ErrorIs(t, err, os.ErrInvalid, name)
	}
}

// Only a peer that is not rdmaconn sends with invalidate, so the back ends' own tests
// cover the wire.
func TestSharingADomainEndsInvalidation(tt *testing.T) {
	for name, s := range map[string]conntest.Setup{"iwarp": softwareIWARP(), "roce": simulated(tt, simfabric.Ethernet)} {
		newEndpointTest(tt, s).run(name, func(t endpointTest) {
			_, first := t.pair()
			require.True(t, first.Limits().Invalidate)
			domain, err := first.ShareDomain()
			require.NoError(t, err)
			defer domain.Close()
			require.False(t, first.Limits().Invalidate)
			_, second := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{Domain: domain})
			require.False(t, second.Limits().Invalidate)
		})
	}
}
