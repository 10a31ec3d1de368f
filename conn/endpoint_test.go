package conn_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/shm"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// checkEndpoints runs the checks that hold on every back end.
func checkEndpoints(t *testing.T, setup func(*testing.T) conntest.Setup) {
	for _, check := range []struct {
		name string
		run  func(endpointTest)
	}{
		{"Handshake", checkEndpointHandshake},
		{"Reject", checkEndpointReject},
		{"OversizedPrivateData", checkOversizedPrivateData},
		{"Messages", checkMessages},
		{"MessageTooLong", checkMessageTooLong},
		{"ScatterGather", checkScatterGather},
		{"Immediate", checkImmediate},
		{"DeepQueues", checkDeepQueues},
		{"DirectReceives", checkDirectReceives},
		{"Concurrent", checkConcurrentWork},
		{"Set", checkEndpointSet},
		{"Close", checkEndpointClose},
		{"Protection", checkProtection},
		{"RevokeUnderReads", checkRevokeUnderReads},
		{"SharedDomain", checkSharedDomain},
		{"OpenedDomain", checkOpenedDomain},
	} {
		t.Run(check.name, func(t *testing.T) { check.run(newEndpointTest(t, setup(t))) })
	}
}

func simulated(t *testing.T, kind simfabric.Kind) conntest.Setup {
	f, a, b := simfabric.Pair(simfabric.Config{Kind: kind}, 1)
	t.Cleanup(f.Close)
	return conntest.Setup{
		Network: "rdma", Address: netip.AddrPortFrom(b.Port(0).Addr(), 0).String(),
		Dialer: conn.Dialer{Providers: a.Providers()}, Listen: conn.ListenConfig{Providers: b.Providers()},
	}
}

// softwareSetups returns the software back ends that this system has, by name.
func softwareSetups() map[string]func() conntest.Setup {
	loopback := func() string { return netip.AddrPortFrom(conntest.Loopback(), 0).String() }
	setups := map[string]func() conntest.Setup{
		"SoftwareIWARP": func() conntest.Setup { return over(iwarp.Software(iwarp.Config{}), loopback()) },
	}
	if runtime.GOOS == "linux" {
		setups["SoftwareRoCE"] = softwareRoCE
		setups["SharedMemory"] = func() conntest.Setup { return over(shm.New(shm.Config{}), loopback()) }
	}
	return setups
}

func TestEndpoints(t *testing.T) {
	setups := map[string]func(*testing.T) conntest.Setup{
		"SimulatedIB": func(t *testing.T) conntest.Setup { return simulated(t, simfabric.InfiniBand) },
		"MinimalDevice": func(t *testing.T) conntest.Setup {
			s, _ := onMinimalDevice(t, simulated(t, simfabric.Ethernet))
			return s
		},
	}
	for name, setup := range softwareSetups() {
		setups[name] = func(*testing.T) conntest.Setup { return setup() }
	}
	for name, setup := range setups {
		t.Run(name, func(t *testing.T) { checkEndpoints(t, setup) })
	}
}

// requirePadded checks private data, which some wires pad with zeros.
func requirePadded(t endpointTest, want string, got []byte) {
	t.Helper()
	require.Equal(t, want, string(bytes.TrimRight(got, "\x00")))
}

func checkEndpointHandshake(t endpointTest) {
	req, outcome := t.dial(t.listen(), conn.EndpointConfig{PrivateData: []byte("hello"), InitiatorDepth: 1, ResponderDepth: -1})
	requirePadded(t, "hello", req.PrivateData)
	served := 0
	if req.Provider.Network() == "iwarp" && req.Provider.Backend() == provider.Adapter {
		served = 1 // for keepalives
	}
	if !t.ServerPicksDepths {
		require.Equal(t, []int{1, served}, []int{req.InitiatorDepth, req.ResponderDepth})
	}

	// The acceptance carries a key, and the acceptor sends first.
	memory := conntest.Bytes(1, 100)
	server := t.accept(req, conn.EndpointConfig{InitiatorDepth: 4, Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		return binary.Append(nil, binary.BigEndian, t.expose(ep, memory, conn.RemoteRead).Remote())
	}})
	require.NoError(t, server.Send(t.ctx, []byte("first")))
	client, err := outcome()
	require.NoError(t, err)
	t.requireReceives(client, []byte("first"))
	var remote conn.Remote
	_, err = binary.Decode(client.PrivateData(), binary.BigEndian, &remote)
	require.NoError(t, err)
	got := make([]byte, len(memory))
	require.NoError(t, client.Read(t.ctx, remote, got))
	t.requireSame(memory, got)

	requirePadded(t, "hello", server.PrivateData())
	require.Equal(t, client.LocalAddr(), req.RemoteAddr)
	require.Equal(t, client.RemoteAddr(), req.LocalAddr)
	require.Equal(t, client.LocalAddr(), server.RemoteAddr())
	require.Equal(t, req.Provider, server.Info().Path.Provider)
	require.Equal(t, 1, client.Limits().InitiatorDepth)
	if !t.ServerPicksDepths {
		require.Contains(t, server.Info().Unapplied, fmt.Sprintf("InitiatorDepth: the device and the peer allow %d, not 4", served))
	}
	if served == 0 {
		requireFatal(t.T, server.Read(t.ctx, remote, got), "read", errors.ErrUnsupported)
	}

	_, err = req.Accept(t.ctx, conn.EndpointConfig{})
	require.ErrorContains(t, err, "has been answered")
	require.NoError(t, req.Reject(nil))
	t.sendAndReceive(client, server)
}

func checkEndpointReject(t endpointTest) {
	req, outcome := t.dial(t.listen(), conn.EndpointConfig{})
	require.NoError(t, req.Reject([]byte("not today")))
	_, err := outcome()
	requireFatal(t.T, err, "dial", conn.ErrRejected)
	reject, _ := errors.AsType[*conn.RejectError](err)
	requirePadded(t, "not today", reject.Data)
}

func checkOversizedPrivateData(t endpointTest) {
	l := t.listen()
	req, outcome := t.dial(l, conn.EndpointConfig{})
	connect, accept, reject := 56, 196, 148
	if network := req.Provider.Network(); network == "iwarp" || network == "shm" {
		connect, accept, reject = 251, 251, 251
	}
	over := func(err error, op string, limit int) {
		t.Helper()
		requireFatal(t.T, err, op, syscall.EMSGSIZE)
		size, _ := errors.AsType[*conn.SizeError](err)
		require.Equal(t, conn.SizeError{What: "private data", Size: limit + 1, Limit: limit}, *size)
	}
	refused := func() {
		t.Helper()
		_, err := outcome()
		require.ErrorIs(t, err, conn.ErrRejected)
	}
	over(req.Reject(make([]byte, reject+1)), "reject", reject)
	refused()
	req, outcome = t.dial(l, conn.EndpointConfig{})
	_, err := req.Accept(t.ctx, conn.EndpointConfig{PrivateData: make([]byte, accept+1)})
	over(err, "accept", accept)
	refused()
	for _, cfg := range []conn.EndpointConfig{
		{PrivateData: make([]byte, connect+1)},
		{Prepare: func(*conn.Endpoint) ([]byte, error) { return make([]byte, connect+1), nil }},
	} {
		_, err = t.Dialer.DialEndpoint(t.ctx, t.Network, l.Addr().String(), cfg)
		over(err, "dial", connect)
	}

	// None of those dials reached the listener, and data of exactly the limit is accepted.
	req, outcome = t.dial(l, conn.EndpointConfig{PrivateData: conntest.Bytes(1, connect)})
	t.requireSame(conntest.Bytes(1, connect), req.PrivateData)
	t.accept(req, conn.EndpointConfig{PrivateData: conntest.Bytes(2, accept)})
	client, err := outcome()
	require.NoError(t, err)
	t.requireSame(conntest.Bytes(2, accept), client.PrivateData())
}

func checkMessages(t endpointTest) {
	const depth, size = 3, 70_000
	client, server := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{ReceiveDepth: depth, ReceiveSize: size})
	for round, sizes := range [][]int{{0, 1, 64}, {65, 4096}, {4097, size, 3}, {size}} {
		for _, n := range sizes {
			require.NoError(t, client.Send(t.ctx, conntest.Bytes(byte(round), n)))
		}
		for _, n := range sizes {
			if n > 0 {
				_, err := server.Receive(t.ctx, make([]byte, n-1))
				requireFatal(t.T, err, "receive", syscall.EMSGSIZE)
			}
			t.requireReceives(server, conntest.Bytes(byte(round), n))
		}
	}
}

func checkMessageTooLong(t endpointTest) {
	client, server := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{ReceiveSize: 100})
	t.requireEnded(client, client.Send(t.ctx, make([]byte, 101)), conn.ErrProtocol)
	t.requireRefuses(server, conn.ErrProtocol)
}

func checkScatterGather(t endpointTest) {
	const size = 100_000
	client, server := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{ReceiveSize: size, ReceiveDepth: 2})
	theirs := make([]byte, 2*size)
	remote := t.expose(server, theirs, conn.RemoteRead|conn.RemoteWrite).Remote()
	seed := byte(0)
	for _, memory := range [][]byte{t.alloc(client, size), make([]byte, size)} {
		for _, n := range []int{50, 3000, size} {
			for _, pieces := range []int{1, 3, 40} {
				seed++
				b, want := memory[size-n:], conntest.Bytes(seed, n)
				copy(b, want)
				require.NoError(t, client.Write(t.ctx, remote.At(7), slicesOf(b, pieces)...))
				require.NoError(t, client.Send(t.ctx, slicesOf(b, pieces)...))
				got := make([]byte, n)
				received, err := server.Receive(t.ctx, slicesOf(got, pieces)...)
				require.NoError(t, err)
				t.requireSame(want, got[:received])
				t.requireSame(want, theirs[7:7+n])

				clear(b)
				require.NoError(t, client.Read(t.ctx, remote.At(7), slicesOf(b, pieces)...))
				t.requireSame(want, b)
				t.sendAndReceive(client, server)
			}
		}
	}
}

func checkImmediate(t endpointTest) {
	client, server := t.pair()
	theirs := make([]byte, 5000)
	send := conn.Work{Op: conn.OpSend, Buf: []byte("abc"), Immediate: 0x01020304, HasImmediate: true}
	write := conn.Work{
		Op: conn.OpWrite, Buf: conntest.Bytes(1, 5000), HasImmediate: true,
		Remote: t.expose(server, theirs, conn.RemoteWrite).Remote(),
	}
	require.Equal(t, client.Info().Network != "iwarp", client.Limits().Immediate)
	if !client.Limits().Immediate {
		requireFatal(t.T, client.Post(send, write), "post", errors.ErrUnsupported)
		t.sendAndReceive(client, server)
		return
	}
	require.NoError(t, client.Post(send, write))
	for _, want := range []conn.Completion{
		{Op: conn.OpReceive, Len: 3, Immediate: 0x01020304, HasImmediate: true},
		{Op: conn.OpReceive, Written: 5000, HasImmediate: true},
	} {
		got, err := server.Do(t.ctx, conn.Work{Op: conn.OpReceive, Buf: make([]byte, 3)})
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	t.requireSame(write.Buf, theirs)
}

func checkDeepQueues(t endpointTest) {
	const n, size = 150, 200
	client, server := t.pairWith(conn.EndpointConfig{SendDepth: 8, InitiatorDepth: 2}, conn.EndpointConfig{})
	remote := t.expose(server, make([]byte, n*size), conn.RemoteRead|conn.RemoteWrite).Remote()
	out, in := t.alloc(client, n*size), t.alloc(client, n*size)
	copy(out, conntest.Bytes(1, n*size))
	var works []conn.Work
	for i := range 2 * n {
		at := i % n * size
		w := conn.Work{ID: ^uint64(i), Op: conn.OpWrite, Buf: out[at : at+size], Remote: remote.At(at)}
		if i >= n {
			w.Op, w.Buf = conn.OpRead, in[at:at+size]
		}
		works = append(works, w)
	}
	require.NoError(t, client.Post(works...))
	for i, c := range t.collect(client, 2*n) {
		require.Equal(t, conn.Completion{ID: works[i].ID, Op: works[i].Op, Len: size}, c)
	}
	t.requireSame(out, in)
	got, err := client.Poll(make([]conn.Completion, 1))
	require.NoError(t, err)
	require.Zero(t, got)
}

func checkDirectReceives(t endpointTest) {
	const n, size = 5, 9000
	var memory []byte
	client, server := t.pairWith(conn.EndpointConfig{DirectReceives: true, ReceiveDepth: 2, Prepare: func(ep *conn.Endpoint) ([]byte, error) {
		r, err := ep.Alloc((n + 1) * size)
		if err != nil {
			return nil, err
		}
		memory = r.Bytes()
		for i, b := range slices.Collect(slices.Chunk(memory, size)) {
			err = errors.Join(err, ep.Post(conn.Work{ID: uint64(i), Op: conn.OpReceive, More: slicesOf(b, 1+i*i)}))
		}
		return nil, err
	}}, conn.EndpointConfig{})
	for i := range n {
		want := conntest.Bytes(byte(i), size-i)
		require.NoError(t, server.Send(t.ctx, want))
		require.Equal(t, conn.Completion{ID: uint64(i), Op: conn.OpReceive, Len: size - i}, t.collect(client, 1)[0])
		t.requireSame(append(want, make([]byte, i)...), memory[i*size:][:size])
	}
	_, err := client.Receive(t.ctx, memory)
	require.ErrorContains(t, err, "receives are made with Post")

	// The receive that is left is reported too.
	require.NoError(t, client.Close())
	requireFatal(t.T, t.collect(client, 1)[0].Err, "receive", net.ErrClosed)
	_, err = client.Poll(make([]conn.Completion, 1))
	requireFatal(t.T, err, "poll", net.ErrClosed)
}

func checkConcurrentWork(t endpointTest) {
	const workers, rounds, size = 8, 15, 3000
	client, server := t.pair()
	remote := t.expose(server, make([]byte, workers*size), conn.RemoteRead|conn.RemoteWrite).Remote()
	var g errgroup.Group
	for w := range workers {
		g.Go(func() error { // echoes anyone's messages
			for range rounds {
				var b [1]byte
				if _, err := server.Receive(t.ctx, b[:]); err != nil {
					return err
				}
				if err := server.Send(t.ctx, b[:]); err != nil {
					return err
				}
			}
			return nil
		})
		g.Go(func() error {
			ctx, cancel := context.WithCancel(t.ctx)
			defer cancel()
			for round := range rounds {
				want := conntest.Bytes(byte(w*rounds+round), size)
				got := make([]byte, size)
				place := remote.At(w * size)
				err := errors.Join(client.Write(ctx, place, want), client.Read(ctx, place, got), client.Send(ctx, want[:1]))
				if err == nil && !bytes.Equal(want, got) {
					err = errors.New("a Read did not see the Write before it")
				}
				_, receiveErr := client.Receive(ctx, got)
				if err != nil || receiveErr != nil {
					return errors.Join(err, receiveErr)
				}
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
}

func checkEndpointClose(t endpointTest) {
	const size = 1 << 20
	client, server := t.pair()
	theirs, want := make([]byte, size), conntest.Bytes(1, size)
	blocked := make(chan error, 1)
	go func() {
		_, err := client.Receive(t.ctx)
		blocked <- err
	}()
	require.NoError(t, client.Write(t.ctx, t.expose(server, theirs, conn.RemoteWrite).Remote(), want))
	require.NoError(t, client.Send(t.ctx, []byte("last message")))
	require.NoError(t, client.Close())
	requireFatal(t.T, <-blocked, "receive", net.ErrClosed)
	requireFatal(t.T, client.Close(), "close", net.ErrClosed)
	requireFatal(t.T, client.Send(t.ctx), "send", net.ErrClosed)
	_, err := client.Alloc(1)
	require.ErrorIs(t, err, net.ErrClosed)

	_, err = server.Wait(t.ctx, make([]conn.Completion, 1))
	requireFatal(t.T, err, "wait", conn.ErrDisconnected)
	t.requireReceives(server, []byte("last message"))
	t.requireSame(want, theirs)
	_, err = server.Receive(t.ctx)
	requireFatal(t.T, err, "receive", conn.ErrDisconnected)
	require.NoError(t, server.Close())
}
