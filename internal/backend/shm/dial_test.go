//go:build linux

package shm

import (
	"context"
	"crypto/rand"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// connect starts q's handshake, and returns a function that waits for it.
func connect(ctx context.Context, q verbs.ActiveQP) (outcome func() error) {
	var g errgroup.Group
	g.Go(func() error {
		_, err := q.Connect(ctx, verbs.Params{})
		return err
	})
	return g.Wait
}

// Once a listener has died, anyone can take the name of its offer.
func TestADialerOpensOnlyForTheProof(t *testing.T) {
	eachPlace(t, func(t *testing.T, p Provider) {
		o := &offer{inDir: p.config.Dir != "", token: secret{1}, proof: secret{2}}
		rand.Read(o.name[:])
		for _, c := range []struct {
			answer *message
			want   error
		}{
			{&message{kind: messageAccept, secret: o.token}, verbs.ErrProtocol},
			{&message{kind: messageAccept, secret: o.name}, verbs.ErrProtocol},
			{&message{kind: messageReject}, verbs.ErrProtocol},
			{&message{kind: messageRequest, secret: o.proof}, verbs.ErrProtocol},
			{nil, verbs.ErrNoListener},
			{&message{kind: messageAccept, secret: o.proof}, nil},
		} {
			taken, err := listenSocket(p.socketName(o))
			require.NoError(t, err)
			q, err := claimer{p, o}.NewQP(t.Context(), provider.Path{}, verbs.QPConfig{Options: patient})
			require.NoError(t, err)
			outcome := connect(t.Context(), q)
			sock, err := taken.accept(bounded(t))
			require.NoError(t, err)
			taken.close()
			shown, fd, err := sock.receive(bounded(t))
			require.NoError(t, err)
			closeFD(fd)
			require.NotContains(t, string(shown), string(o.proof[:]))
			if c.answer != nil {
				require.NoError(t, sock.send(c.answer.marshal(), -1))
			}
			sock.close()
			require.ErrorIs(t, outcome(), c.want)
			require.NoError(t, q.Close())
		}
	})
}

var patient = verbs.Options{FailureTimeout: waitLimit}

func TestADialerGivesUpOnASilentSocket(t *testing.T) {
	eachPlace(t, func(t *testing.T, p Provider) {
		m := makeOffer(t, p)
		cfg := verbs.QPConfig{Options: verbs.Options{FailureTimeout: 20 * time.Millisecond}}
		q, err := claimer{p, m.offer}.NewQP(t.Context(), provider.Path{}, cfg)
		require.NoError(t, err)
		defer q.Close()
		require.ErrorIs(t, connect(t.Context(), q)(), verbs.ErrUnreachable)
	})
}

// A meeting is a handshake that has got as far as the listener's application.
type meeting struct {
	listener verbs.Listener
	client   verbs.ActiveQP
	cancel   func()
	outcome  func() error
}

func (m meeting) next(t *testing.T) verbs.Request {
	r, err := m.listener.Next(bounded(t))
	require.NoError(t, err)
	return r
}

func newServer(t *testing.T, r verbs.Request) verbs.QP {
	q, err := r.NewQP(verbs.QPConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { q.Close() })
	return q
}

func TestNoOutcomeOfAHandshakeLeavesAnything(t *testing.T) {
	outcomes := map[string]func(*testing.T, meeting){
		"accepted": func(t *testing.T, m meeting) {
			r := m.next(t)
			newServer(t, r)
			require.NoError(t, r.Accept(t.Context(), verbs.Params{}))
			require.NoError(t, m.outcome())
		},
		"rejected": func(t *testing.T, m meeting) {
			r := m.next(t)
			newServer(t, r)
			require.NoError(t, r.Reject(nil))
			require.ErrorIs(t, m.outcome(), verbs.ErrRejected)
		},
		"dial cancelled": func(t *testing.T, m meeting) {
			r := m.next(t)
			newServer(t, r)
			m.cancel()
			require.ErrorIs(t, m.outcome(), context.Canceled)
			require.ErrorIs(t, r.Accept(t.Context(), verbs.Params{}), verbs.ErrDisconnected)
		},
		"dialer closed": func(t *testing.T, m meeting) {
			r := m.next(t)
			require.NoError(t, m.client.Close())
			require.ErrorIs(t, m.outcome(), net.ErrClosed)
			require.NoError(t, r.Reject(nil))
		},
		"acceptor closed": func(t *testing.T, m meeting) {
			r := m.next(t)
			require.NoError(t, newServer(t, r).Close())
			require.ErrorIs(t, r.Accept(t.Context(), verbs.Params{}), net.ErrClosed)
			require.ErrorIs(t, m.outcome(), verbs.ErrNoListener)
		},
		"listener closed with a claim": func(t *testing.T, m meeting) {
			claims := m.listener.(*tcpListener).claims
			claims <- m.next(t)
			require.NoError(t, m.listener.Close())
			require.ErrorIs(t, m.outcome(), verbs.ErrNoListener)
		},
		"listener closed at once": func(t *testing.T, m meeting) {
			require.NoError(t, m.listener.Close())
			require.Error(t, m.outcome())
		},
	}
	eachPlace(t, func(t *testing.T, p Provider) {
		for name, end := range outcomes {
			t.Run(name, func(t *testing.T) {
				l, err := p.Listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{Options: patient})
				require.NoError(t, err)
				defer l.Close()
				q, err := p.NewQP(t.Context(), p.path(loopback, l.Addr()), verbs.QPConfig{Options: patient})
				require.NoError(t, err)
				defer q.Close()
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				end(t, meeting{l, q, cancel, connect(ctx, q)})
			})
		}
	})
}
