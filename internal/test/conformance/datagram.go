package conformance

import (
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var datagramChecks = []check{
	{"Bind", testDatagramBind},
	{"Resolve", testResolve},
	{"ResolveRefused", testResolveRefused},
	{"ResolveIsFresh", testResolveIsFresh},
	{"SendAndReply", testDatagramSendAndReply},
	{"Limits", testDatagramLimits},
	{"Overflow", testDatagramOverflow},
	{"Concurrent", testDatagramConcurrent},
	{"Deadline", testDatagramDeadline},
	{"Close", testDatagramClose},
	{"ResolveGivesUp", testResolveGivesUp},
}

func bind(t *testing.T, p verbs.Provider, addr netip.AddrPort, cfg verbs.DatagramConfig) verbs.DatagramQP {
	t.Helper()
	require.Implements(t, (*verbs.DatagramProvider)(nil), p)
	qp, err := p.(verbs.DatagramProvider).ListenDatagram(addr, cfg)
	require.NoError(t, err, "ListenDatagram")
	t.Cleanup(func() { _ = qp.Close() })
	require.NoError(t, qp.SetReadDeadline(time.Now().Add(waitLimit)))
	return qp
}

func (s Setup) datagramServer(t *testing.T, cfg verbs.DatagramConfig) verbs.DatagramQP {
	t.Helper()
	return bind(t, s.Server, netip.AddrPortFrom(s.ListenAddr, 0), cfg)
}

func (s Setup) datagramClient(t *testing.T, cfg verbs.DatagramConfig) verbs.DatagramQP {
	t.Helper()
	path, err := s.Client.Route(bounded(t), s.query(netip.AddrPortFrom(s.ListenAddr, 1)))
	require.NoError(t, err, "Route")
	local := path.Local
	if !local.IsValid() { // the back end picks one when it dials
		local = s.ListenAddr
	}
	return bind(t, s.Client, netip.AddrPortFrom(local, 0), cfg)
}

func (s Setup) datagramPair(t *testing.T) (client, server verbs.DatagramQP, to verbs.Destination) {
	t.Helper()
	server, client = s.datagramServer(t, verbs.DatagramConfig{}), s.datagramClient(t, verbs.DatagramConfig{})
	to, _, err := client.Resolve(bounded(t), server.Addr(), nil)
	require.NoError(t, err, "Resolve")
	return client, server, to
}

func receive(t *testing.T, qp verbs.DatagramQP, want []byte) verbs.Datagram {
	t.Helper()
	buf := make([]byte, qp.MTU())
	d, err := qp.Receive(buf)
	require.NoError(t, err, "Receive")
	requireBytes(t, want, buf[:d.Len], "datagram")
	return d
}

func startReceive(qp verbs.DatagramQP) <-chan error {
	return start(func() error { _, err := qp.Receive(make([]byte, 16)); return err })
}

func testDatagramBind(t *testing.T, s Setup) {
	qp, other := s.datagramServer(t, verbs.DatagramConfig{}), s.datagramServer(t, verbs.DatagramConfig{})
	require.Equal(t, s.ListenAddr, qp.Addr().Addr())
	require.NotZero(t, qp.Addr().Port())
	require.NotEqual(t, qp.Addr(), other.Addr())
	require.NotEqual(t, qp.QPN(), other.QPN())
	require.Contains(t, []int{256, 512, 1024, 2048, 4096}, qp.MTU())

	_, err := s.Server.(verbs.DatagramProvider).ListenDatagram(qp.Addr(), verbs.DatagramConfig{})
	require.Error(t, err, "a second queue pair on one port")
	l, err := s.Server.Listen(qp.Addr(), verbs.ListenConfig{})
	require.NoError(t, err, "connections have their own port space")
	require.NoError(t, l.Close())
}

func testResolve(t *testing.T, s Setup) {
	type question struct {
		from netip.AddrPort
		data []byte
	}
	asked := make(chan question, 64)
	server := s.datagramServer(t, verbs.DatagramConfig{Answer: func(from netip.AddrPort, data []byte) ([]byte, bool) {
		asked <- question{from, slices.Clone(data)}
		return Pattern(2, verbs.MaxAnswerData), true
	}})
	client := s.datagramClient(t, verbs.DatagramConfig{})

	to, answer, err := client.Resolve(bounded(t), server.Addr(), Pattern(1, verbs.MaxResolveData))
	require.NoError(t, err)
	require.Equal(t, server.QPN(), to.QPN)
	require.Equal(t, to.LID != 0, server.LID() != 0, "only InfiniBand has LIDs")
	require.Equal(t, s.ListenAddr, to.Addr)
	require.Positive(t, to.MTU)
	require.LessOrEqual(t, to.MTU, client.MTU())
	requireBytes(t, Pattern(2, verbs.MaxAnswerData), answer, "the reply's private data")
	q := await(t, asked, "Answer")
	require.Equal(t, client.Addr().Addr(), q.from.Addr())
	requireBytes(t, Pattern(1, verbs.MaxResolveData), q.data, "the request's private data")

	_, _, err = client.Resolve(bounded(t), server.Addr(), make([]byte, verbs.MaxResolveData+1))
	requireSizeError(t, err, verbs.MaxResolveData)
}

func testResolveRefused(t *testing.T, s Setup) {
	server := s.datagramServer(t, verbs.DatagramConfig{
		Answer: func(netip.AddrPort, []byte) ([]byte, bool) { return nil, false },
	})
	client, gone := s.datagramClient(t, verbs.DatagramConfig{}), s.datagramServer(t, verbs.DatagramConfig{})
	vacant := gone.Addr()
	require.NoError(t, gone.Close())
	for addr, want := range map[netip.AddrPort]error{server.Addr(): verbs.ErrRejected, vacant: verbs.ErrNoListener} {
		_, _, err := client.Resolve(bounded(t), addr, nil)
		require.ErrorAs(t, err, new(*verbs.RejectError))
		require.ErrorIs(t, err, want)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
	}
}

func testResolveIsFresh(t *testing.T, s Setup) {
	client, old, _ := s.datagramPair(t)
	addr := old.Addr()
	require.NoError(t, old.Close())
	server := bind(t, s.Server, addr, verbs.DatagramConfig{})
	to, _, err := client.Resolve(bounded(t), addr, nil)
	require.NoError(t, err)
	require.Equal(t, server.QPN(), to.QPN)
	require.NoError(t, client.Send(to, []byte("again"), 0, false))
	receive(t, server, []byte("again"))
}

func testDatagramSendAndReply(t *testing.T, s Setup) {
	client, server, to := s.datagramPair(t)
	for i, n := range []int{0, 1, 2, 3, 4, 255, to.MTU - 1, to.MTU} {
		imm, hasImm := uint32(i/2)*0x01020304, i%2 == 1
		payload := Pattern(i, n)
		require.NoError(t, client.Send(to, payload, imm, hasImm))
		clear(payload)
		d := receive(t, server, Pattern(i, n))
		require.Equal(t, hasImm, d.HasImm)
		if hasImm {
			require.Equal(t, imm, d.Imm)
		}
		require.Equal(t, client.QPN(), d.From.QPN)
		if s.Server.Network() != "ib" {
			require.Equal(t, client.Addr().Addr(), d.From.Addr)
		}

		require.NoError(t, server.Send(d.From, Pattern(-i, n), 0, false))
		require.Equal(t, server.QPN(), receive(t, client, Pattern(-i, n)).From.QPN)
	}
}

func testDatagramLimits(t *testing.T, s Setup) {
	client, server, to := s.datagramPair(t)
	requireSizeError(t, client.Send(to, make([]byte, to.MTU+1), 0, false), to.MTU)

	wrongKey := to
	wrongKey.QKey ^= 1
	require.NoError(t, client.Send(wrongKey, []byte("dropped"), 0, false))
	require.NoError(t, client.Send(to, Pattern(1, 100), 0, false))
	buf := make([]byte, 20)
	d, err := server.Receive(buf[:10])
	require.NoError(t, err)
	require.Equal(t, 100, d.Len)
	requireBytes(t, append(Pattern(1, 100)[:10], make([]byte, 10)...), buf, "a truncated datagram")
}

// testDatagramOverflow floods a queue pair that nobody reads. Neither end may
// block or stop receiving.
func testDatagramOverflow(t *testing.T, s Setup) {
	client, server, to := s.datagramPair(t)
	require.NoError(t, await(t, start(func() (err error) {
		for i := 0; i < 3000 && err == nil; i++ {
			err = client.Send(to, []byte("flood"), 0, false)
		}
		return err
	}), "Send to a full queue"))

	heard := start(func() error {
		for {
			if d, err := server.Receive(nil); err != nil || d.HasImm {
				return err
			}
		}
	})
	for {
		require.NoError(t, client.Send(to, nil, 1, true))
		select {
		case err := <-heard:
			require.NoError(t, err)
			return
		case <-time.After(quietPeriod):
		}
	}
}

func testDatagramConcurrent(t *testing.T, s Setup) {
	const workers, rounds = 4, 25
	client, server, to := s.datagramPair(t)
	seen := make(chan uint32, workers*rounds)
	var done []<-chan error
	for w := range workers {
		done = append(done, start(func() error {
			buf := make([]byte, 64)
			for i := range rounds {
				id := w*rounds + i
				if err := client.Send(to, Pattern(id, 64), uint32(id), true); err != nil {
					return err
				}
				d, err := server.Receive(buf)
				if err != nil {
					return err
				}
				if slices.Equal(buf, Pattern(int(d.Imm), 64)) {
					seen <- d.Imm
				}
			}
			return nil
		}))
	}
	for _, c := range done {
		require.NoError(t, await(t, c, "a worker"))
	}
	distinct := make(map[uint32]bool)
	for range len(seen) {
		distinct[<-seen] = true
	}
	require.Len(t, distinct, workers*rounds, "each datagram arrives whole, once")
}

func testDatagramDeadline(t *testing.T, s Setup) {
	client, server, to := s.datagramPair(t)
	require.NoError(t, server.SetReadDeadline(time.Time{}))
	first, second := startReceive(server), startReceive(server)
	requirePending(t, first, "Receive returned with nothing")
	require.NoError(t, server.SetReadDeadline(time.Now().Add(quietPeriod)))
	require.ErrorIs(t, await(t, first, "the deadline"), os.ErrDeadlineExceeded)
	require.ErrorIs(t, await(t, second, "the deadline"), os.ErrDeadlineExceeded)

	require.NoError(t, client.Send(to, []byte("kept"), 0, false))
	time.Sleep(quietPeriod)
	require.ErrorIs(t, await(t, startReceive(server), "a past deadline"), os.ErrDeadlineExceeded)
	require.NoError(t, server.SetReadDeadline(time.Now().Add(waitLimit)))
	receive(t, server, []byte("kept"))
}

func testDatagramClose(t *testing.T, s Setup) {
	client, server, to := s.datagramPair(t)
	pending := startReceive(client)
	requirePending(t, pending, "Receive returned with nothing")
	require.NoError(t, client.Close())
	require.ErrorIs(t, await(t, pending, "Close to end Receive"), net.ErrClosed)
	require.ErrorIs(t, await(t, startReceive(client), "Receive after Close"), net.ErrClosed)
	require.ErrorIs(t, client.Send(to, nil, 0, false), net.ErrClosed)
	_, _, err := client.Resolve(bounded(t), server.Addr(), nil)
	require.ErrorIs(t, err, net.ErrClosed)
}

func testResolveGivesUp(t *testing.T, s Setup) {
	const timeout = 500 * time.Millisecond
	patient, server, _ := s.datagramPair(t)
	resolve := func(ctx context.Context, qp verbs.DatagramQP) <-chan error {
		return start(func() error { _, _, err := qp.Resolve(ctx, server.Addr(), nil); return err })
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, await(t, resolve(ctx, patient), "a cancelled Resolve"), context.Canceled)
	if s.Cut == nil {
		return
	}

	hasty := s.datagramClient(t, verbs.DatagramConfig{Options: verbs.Options{FailureTimeout: timeout}})
	s.Cut(t)
	began := time.Now()
	ctx, cancel = context.WithCancel(t.Context())
	cancelled, closed := resolve(ctx, patient), resolve(t.Context(), patient)
	requireFailure(t, await(t, resolve(t.Context(), hasty), "Resolve to give up"))
	cancel()
	require.ErrorIs(t, await(t, cancelled, "Resolve to be cancelled"), context.Canceled)
	require.NoError(t, patient.Close())
	require.ErrorIs(t, await(t, closed, "Close to end Resolve"), net.ErrClosed)
	require.Less(t, time.Since(began), timeout+slack)
}
