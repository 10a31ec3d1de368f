package conn_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func newSet(tb testing.TB, members ...*conn.Endpoint) *conn.EndpointSet {
	tb.Helper()
	set := new(conn.EndpointSet)
	for _, ep := range members {
		require.NoError(tb, set.Add(ep))
	}
	return set
}

func (t endpointTest) nextEvent(set *conn.EndpointSet) conn.EndpointEvent {
	t.Helper()
	events := make([]conn.EndpointEvent, 1)
	n, err := set.Wait(t.ctx, events)
	require.NoError(t, err)
	require.Equal(t, 1, n)
	return events[0]
}

// requireEvent compares with ==, since a deep comparison would read the endpoint's state.
func (t endpointTest) requireEvent(set *conn.EndpointSet, want conn.EndpointEvent) {
	t.Helper()
	got := t.nextEvent(set)
	require.True(t, got == want, "got %+v, want %+v", got, want)
}

// requireEndEvent checks that the next event reports the end of ep.
func (t endpointTest) requireEndEvent(set *conn.EndpointSet, ep *conn.Endpoint, kind error) {
	t.Helper()
	got := t.nextEvent(set)
	require.True(t, got == conn.EndpointEvent{Endpoint: ep, Err: got.Err}, "got %+v", got)
	require.ErrorIs(t, got.Err, kind)
	require.IsType(t, &net.OpError{}, got.Err)
}

// requireNoEvent needs virtual time.
func (t endpointTest) requireNoEvent(set *conn.EndpointSet) {
	t.Helper()
	t.requireTimeout(time.Second, func(ctx context.Context) error {
		_, err := set.Wait(ctx, make([]conn.EndpointEvent, 1))
		return err
	})
}

func checkEndpointSet(t endpointTest) {
	client, server := t.pair()
	set := newSet(t, server)
	require.NoError(t, client.Send(t.ctx, []byte("request")))
	t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 1})
	t.requireReceives(server, []byte("request"))

	require.NoError(t, server.Post(conn.Work{ID: 7, Op: conn.OpSend, Buf: []byte("answer")}))
	t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Completions: 1})
	require.Equal(t, []conn.Completion{{ID: 7, Op: conn.OpSend, Len: 6}}, t.collect(server, 1))
	t.requireReceives(client, []byte("answer"))

	require.NoError(t, client.Close())
	t.requireEndEvent(set, server, conn.ErrDisconnected)
}

// A tally adds up the events of one member.
type tally struct{ messages, completions, ends int }

// tallies are kept by several goroutines that wait on one set.
type tallies struct {
	mu       sync.Mutex
	byMember map[*conn.Endpoint]tally
	ends     int
}

// add records event, and returns the number of members that have ended.
func (ts *tallies) add(event conn.EndpointEvent) int {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.byMember[event.Endpoint]
	t.messages += event.Messages
	t.completions += event.Completions
	if event.Err != nil {
		t.ends++
		ts.ends++
	}
	ts.byMember[event.Endpoint] = t
	return ts.ends
}

// answer echoes the messages of event. It leaves the completions, so that all are counted.
func answer(ctx context.Context, event conn.EndpointEvent) error {
	for range event.Messages {
		buf := make([]byte, 16)
		n, err := event.Endpoint.Receive(ctx, buf)
		if err == nil {
			err = event.Endpoint.Post(conn.Work{Op: conn.OpSend, Buf: buf[:n]})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkThousandMembers has three goroutines serve a set, while its members are being added.
func checkThousandMembers(t endpointTest) {
	const rounds = 5
	clients, servers := openEndpoints(t, t.Setup, testsize.Count(1000))
	var set conn.EndpointSet
	got := tallies{byMember: map[*conn.Endpoint]tally{}}
	g, ctx := errgroup.WithContext(t.ctx)
	serving, stop := context.WithCancel(ctx)
	defer stop()
	for _, batch := range []int{1, 7, 64} {
		g.Go(func() error {
			events := make([]conn.EndpointEvent, batch)
			for {
				n, err := set.Wait(serving, events)
				if errors.Is(err, context.Canceled) {
					return nil
				}
				for _, event := range events[:n] {
					err = errors.Join(err, answer(ctx, event))
					if got.add(event) == len(servers) {
						stop()
					}
				}
				if err != nil {
					return err
				}
			}
		})
	}
	for i, client := range clients {
		g.Go(func() error { return set.Add(servers[i]) })
		g.Go(func() error {
			for round := range rounds {
				want := fmt.Sprint(i, round)
				buf := []byte(want)
				if err := exchangeMessage(ctx, client, buf); err != nil {
					return err
				}
				if string(buf) != want {
					return fmt.Errorf("%q came back as %q", want, buf)
				}
			}
			if i%2 == 0 {
				servers[i].Abort()
			} else {
				client.Abort()
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
	for _, server := range servers {
		require.Equal(t, tally{messages: rounds, completions: rounds, ends: 1}, got.byMember[server])
	}
}

func TestEndpointSetOfAThousand(t *testing.T) {
	for name, setup := range softwareSetups() {
		t.Run(name, func(t *testing.T) { checkThousandMembers(newEndpointTest(t, setup())) })
	}
	for _, kind := range []simfabric.Kind{simfabric.InfiniBand, simfabric.Ethernet} {
		t.Run("Simulated/"+kind.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { checkThousandMembers(newEndpointTest(t, simulated(t, kind))) })
		})
	}
}

func TestEndpointSetCountsEachMessageOnce(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pair()
		send := func(texts ...string) {
			for _, text := range texts {
				require.NoError(t, client.Send(t.ctx, []byte(text)))
			}
		}
		send("a", "b")
		set := newSet(t, server)
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 2})
		t.requireNoEvent(set)

		send("c")
		t.requireReceives(server, []byte("a"))
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 1})

		send("d", "e")
		for _, text := range []string{"b", "c", "d"} {
			t.requireReceives(server, []byte(text))
		}
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 1})

		require.NoError(t, server.Post(conn.Work{Op: conn.OpReceive, Buf: make([]byte, 1)}, conn.Work{Op: conn.OpReceive, Buf: make([]byte, 1)}))
		send("f", "g")
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 1, Completions: 2})

		send("h")
		t.requireReceives(server, []byte("g"))
		t.requireReceives(server, []byte("h"))
		t.requireNoEvent(set)
	})
}

func TestEndpointSetTakesMembersInTurn(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		clients, servers := openEndpoints(t, t.Setup, 3)
		set := newSet(t, servers...)
		for _, client := range clients {
			require.NoError(t, client.Send(t.ctx))
		}
		for i := range 3 * len(servers) {
			i %= len(servers)
			t.requireEvent(set, conn.EndpointEvent{Endpoint: servers[i], Messages: 1})
			require.NoError(t, clients[i].Send(t.ctx))
		}
	})
}

func TestEndpointSetReportsTheEndLast(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pair()
		set := newSet(t, server)
		require.NoError(t, client.Send(t.ctx, []byte("last")))
		require.NoError(t, client.Close())
		time.Sleep(time.Second)
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 1})
		t.requireEndEvent(set, server, conn.ErrDisconnected)
		t.requireReceives(server, []byte("last"))
		require.NoError(t, server.Close())
		t.requireNoEvent(set)

		require.NoError(t, set.Add(server))
		t.requireEndEvent(set, server, net.ErrClosed)
	})
}

func TestEndpointSetReportsAClosedMember(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{DirectReceives: true})
		require.NoError(t, server.Post(conn.Work{Op: conn.OpReceive, Buf: make([]byte, 1)}))
		set := newSet(t, server)
		require.NoError(t, server.Send(t.ctx, []byte("dropped")))
		time.AfterFunc(time.Second, func() { server.Close() })
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Completions: 1})
		require.ErrorIs(t, t.collect(server, 1)[0].Err, net.ErrClosed)
		t.requireEndEvent(set, server, net.ErrClosed)

		require.NoError(t, set.Add(client))
		client.Abort()
		t.requireEndEvent(set, client, net.ErrClosed)
	})
}

func TestEndpointSetReportsADeadPeer(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, h *twoHosts) {
		_, server := t.pair()
		set := newSet(t, server)
		t.requireNoEvent(set)
		h.a.Port(0).Link().Cut()
		t.requireEndEvent(set, server, conn.ErrPeerLost)
	})
}

func TestEndpointSetMembership(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		var first, second conn.EndpointSet
		client, server := t.pairWith(conn.EndpointConfig{}, conn.EndpointConfig{Prepare: func(ep *conn.Endpoint) ([]byte, error) {
			require.ErrorContains(t, first.Add(ep), "Prepare")
			return nil, nil
		}})
		first.Remove(server)
		require.NoError(t, first.Add(server))
		require.ErrorIs(t, first.Add(server), os.ErrExist)
		require.ErrorIs(t, second.Add(server), os.ErrExist)
		second.Remove(server)
		require.NoError(t, client.Send(t.ctx))
		t.requireEvent(&first, conn.EndpointEvent{Endpoint: server, Messages: 1})

		require.NoError(t, client.Send(t.ctx))
		first.Remove(server)
		t.requireNoEvent(&first)
		time.AfterFunc(time.Second, func() { _ = second.Add(server) })
		t.requireEvent(&second, conn.EndpointEvent{Endpoint: server, Messages: 2})
	})
}

func TestEndpointSetKeepsEventsWhenWaitFails(t *testing.T) {
	inVirtualTime(t, func(t endpointTest, _ *twoHosts) {
		client, server := t.pair()
		set := newSet(t, server)
		require.NoError(t, client.Send(t.ctx))
		ended, cancel := context.WithCancel(t.ctx)
		cancel()
		_, err := set.Wait(ended, make([]conn.EndpointEvent, 1))
		requireFatal(t.T, err, "wait", context.Canceled)
		_, err = set.Wait(t.ctx, nil)
		require.ErrorContains(t, err, "no room")
		t.requireEvent(set, conn.EndpointEvent{Endpoint: server, Messages: 1})
	})
}

func TestEndpointSetKeepsMembersOnlyWhileItIsReachable(t *testing.T) {
	test := newEndpointTest(t, softwareIWARP())
	req, outcome := test.dial(test.listen(), conn.EndpointConfig{})
	server, err := req.Accept(test.ctx, conn.EndpointConfig{})
	require.NoError(t, err)
	client, err := outcome()
	require.NoError(t, err)
	set := newSet(t, server)
	collectGarbage()
	require.NoError(t, client.Send(test.ctx, conntest.Bytes(1, 10)))
	test.requireReceives(test.nextEvent(set).Endpoint, conntest.Bytes(1, 10))
	collectUntil(t, func() bool { return client.Err() != nil })
	require.ErrorIs(t, client.Err(), conn.ErrDisconnected)
}
