package multipath_test

import (
	"context"
	"io"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A middlebox is a dialer's provider whose paths can be reset, and can refuse dials.
type middlebox struct {
	verbs.Provider
	mu       sync.Mutex
	open     map[netip.Addr][]verbs.QP
	refusing map[netip.Addr]bool
}

// throughMiddlebox makes the rig's later dials pass through a middlebox.
func (r *rig) throughMiddlebox() *middlebox {
	m := &middlebox{
		Provider: r.a.Providers()[0].(verbs.Provider),
		open:     make(map[netip.Addr][]verbs.QP),
		refusing: make(map[netip.Addr]bool),
	}
	r.Dialer.Providers = []provider.Provider{m}
	r.Dialer.Paths = planOver(standby, route{m, r.b.Port(0).Addr()}, route{m, r.b.Port(1).Addr()})
	return m
}

func (m *middlebox) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	path, err := m.Provider.Route(ctx, q)
	path.Provider = m
	return path, err
}

func (m *middlebox) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	path.Provider = m.Provider
	qp, err := m.Provider.NewQP(ctx, path, cfg)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	remote := path.Remote.Addr()
	if m.refusing[remote] {
		qp.Close()
		return nil, &verbs.RejectError{Reason: verbs.RejectNoListener}
	}
	m.open[remote] = append(m.open[remote], qp)
	return qp, nil
}

// reset disconnects all that leads to the ports.
func (m *middlebox) reset(ports ...*simfabric.Port) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range ports {
		for _, qp := range m.open[p.Addr()] {
			qp.Close()
		}
		delete(m.open, p.Addr())
	}
}

func (m *middlebox) refuse(refusing bool, ports ...*simfabric.Port) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range ports {
		m.refusing[p.Addr()] = refusing
	}
}

// awaitLoss returns how long c takes to fail, which it must do as a single path does
// whose peer was killed.
func awaitLoss(t *testing.T, c *conn.Conn) time.Duration {
	t.Helper()
	start := time.Now()
	_, err := io.Copy(io.Discard, c)
	require.ErrorIs(t, err, conn.ErrPeerLost)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.NotErrorIs(t, err, syscall.ECONNREFUSED)
	return time.Since(start)
}

func TestKilledPeerGivesTheErrorOfASinglePath(t *testing.T) {
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				single := r.Setup
				single.Address, single.Dialer.Paths = r.b.Port(0).Addr().String()+":0", nil
				control, _ := single.Pair(t)
				write(t, server, []byte("last words"))
				time.Sleep(time.Second)
				r.b.Kill()
				requireRead(t, client, "last words")
				require.Less(t, awaitLoss(t, client), 50*time.Millisecond)

				_, want := control.Read(make([]byte, 1))
				_, got := client.Write([]byte("too late"))
				for _, err := range []error{want, got} {
					require.ErrorIs(t, err, conn.ErrDisconnected)
					require.ErrorContains(t, err, ": peer lost without closing the stream: peer disconnected")
				}
			})
		})
	}
}

func TestKilledPeerIsNoticed(t *testing.T) {
	const soon, afterTheWait = 100 * time.Millisecond, 1200 * time.Millisecond
	closeListener := func(_ *rig, l *conn.Listener) { l.Close() }
	loseAPath := func(r *rig, _ *conn.Listener) {
		r.rail(0).Cut()
		time.Sleep(3 * qos.DefaultFailureTimeout)
	}
	for name, tc := range map[string]struct {
		before               func(*rig, *conn.Listener)
		delay                time.Duration // of each of a round trip's four links
		byDialer, byListener time.Duration
	}{
		"nearby":          {byDialer: soon, byListener: afterTheWait},
		"far away":        {delay: 25 * time.Millisecond, byDialer: 500 * time.Millisecond, byListener: 2500 * time.Millisecond},
		"listener closed": {before: closeListener, byDialer: soon, byListener: soon},
		"one path left":   {before: loseAPath, byDialer: afterTheWait, byListener: afterTheWait},
	} {
		for victim, killDialer := range map[string]bool{"dialer": true, "listener": false} {
			t.Run(name+"/"+victim, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					// With no delay, a dial could arrive before Kill has restarted the host, and be lost.
					delay := max(tc.delay, 50*time.Microsecond)
					r := newRig(t, simfabric.Config{Faults: simfabric.Faults{Delay: delay}}, 2, standby)
					l := r.Listener(t)
					client, server := r.Dial(t, l), conntest.Accept(t, l)
					time.Sleep(time.Second)
					if tc.before != nil {
						tc.before(r, l)
					}
					if killDialer {
						r.a.Kill()
						require.Less(t, awaitLoss(t, server), tc.byListener, "at the listener")
					} else {
						r.b.Kill()
						require.Less(t, awaitLoss(t, client), tc.byDialer, "at the dialer")
					}
				})
			})
		}
	}
}

func TestLivePeerIsNotTakenForKilled(t *testing.T) {
	const outage = qos.DefaultFailureTimeout / 4
	for name, disturb := range map[string]func(*rig, *middlebox, *conn.Listener){
		"one path is reset and refused": func(r *rig, m *middlebox, _ *conn.Listener) {
			m.refuse(true, r.b.Port(0))
			m.reset(r.b.Port(0))
		},
		"the same, while the other is cut": func(r *rig, m *middlebox, _ *conn.Listener) {
			r.rail(1).Cut()
			m.refuse(true, r.b.Port(0))
			m.reset(r.b.Port(0))
			time.Sleep(outage)
			r.rail(1).Mend()
		},
		"the same, while the other is down": func(r *rig, m *middlebox, _ *conn.Listener) {
			r.rail(1).Cut()
			m.refuse(true, r.b.Port(0))
			m.reset(r.b.Ports()...)
			time.Sleep(outage)
			r.rail(1).Mend()
		},
		"each path is refused in turn": func(r *rig, m *middlebox, _ *conn.Listener) {
			for _, p := range []*simfabric.Port{r.b.Port(1), r.b.Port(0), r.b.Port(1)} {
				m.refuse(true, p)
				m.reset(p)
				time.Sleep(outage)
				m.refuse(false, p)
			}
		},
		"all paths are reset": func(r *rig, m *middlebox, _ *conn.Listener) {
			for range 5 {
				m.reset(r.b.Ports()...)
				time.Sleep(700 * time.Millisecond)
			}
		},
		"the listener has closed, and all paths are cut": func(r *rig, _ *middlebox, l *conn.Listener) {
			l.Close()
			// Dials still get through, and are refused.
			r.Filter(func(p simfabric.Packet) simfabric.Verdict {
				return simfabric.Verdict{Drop: p.Type != simfabric.REQ && p.Type != simfabric.REJ}
			})
			time.Sleep(outage)
			r.Filter(nil)
		},
		"the listener has closed, and one path is reset": func(r *rig, m *middlebox, l *conn.Listener) {
			l.Close()
			m.reset(r.b.Port(0))
		},
		"the listener's devices go and return": func(r *rig, m *middlebox, _ *conn.Listener) {
			r.cutAll()
			m.reset(r.b.Ports()...)
			time.Sleep(outage)
			m.refuse(true, r.b.Ports()...) // as before the listener has bound them again
			r.rail(0).Mend()
			r.rail(1).Mend()
			time.Sleep(2 * time.Second)
			m.refuse(false, r.b.Ports()...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				m := r.throughMiddlebox()
				l := r.Listener(t)
				client, server := r.Dial(t, l), conntest.Accept(t, l)
				go func() { _, _ = io.Copy(server, server) }() // the client notices a failure
				time.Sleep(time.Second)
				disturb(r, m, l)
				time.Sleep(2 * qos.DefaultFailureTimeout)
				exchange(t, client)
			})
		})
	}
}

// The joins take turns, so that the last comes long after the reset.
func TestListenerWaitsWhileTheDialerRejoinsOthers(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := r.throughMiddlebox()
		l := r.Listener(t)
		var clients, servers []*conn.Conn
		for range 40 {
			clients = append(clients, r.Dial(t, l))
			servers = append(servers, conntest.Accept(t, l))
		}
		r.Filter(func(p simfabric.Packet) (v simfabric.Verdict) {
			if p.Type == simfabric.REQ {
				v.Delay = 700 * time.Millisecond
			}
			return v
		})
		m.reset(r.b.Ports()...)
		for i, client := range clients {
			write(t, client, []byte("still here"))
			requireRead(t, servers[i], "still here")
		}
	})
}
