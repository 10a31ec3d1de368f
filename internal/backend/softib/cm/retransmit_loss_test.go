package cm

import (
	"fmt"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// Each scenario must end in the same way whatever happens to a few messages.
var scenarios = map[string]func(t *testing.T, w *testNet){
	"client closes":  func(t *testing.T, w *testNet) { session(t, w, 0, true, false) },
	"server closes":  func(t *testing.T, w *testNet) { session(t, w, 0, false, true) },
	"crossing DREQs": func(t *testing.T, w *testNet) { session(t, w, 0, true, true) },
	"slow acceptor":  func(t *testing.T, w *testNet) { session(t, w, 2*timers.GiveUp(), true, false) },
	"client closes at once": func(t *testing.T, w *testNet) {
		var server *side
		w.onRequest = func() {
			require.Nil(t, server, "a second request")
			server = w.accept(w.listener.Next())
		}
		client := w.dial()
		client.onEstablished = func() { w.after(0, func() { client.Close(w.now) }) }
		w.drain()
		client.expect(t, nil)
		server.expect(t, nil, verbs.ErrDisconnected)
	},
	"rejected": func(t *testing.T, w *testNet) {
		requests := 0
		w.onRequest = func() {
			requests++
			require.NoError(t, w.listener.Next().Reject(w.now, []byte("no")))
		}
		client := w.dial()
		w.drain()
		require.Equal(t, []error{&verbs.RejectError{Reason: 28, Data: padded("no", MaxRejectData)}}, client.events)
		require.Equal(t, 1, requests)
	},
	"no listener": func(t *testing.T, w *testNet) {
		w.listener.Close(w.now)
		client := w.dial()
		w.drain()
		client.expect(t, verbs.ErrNoListener)
	},
	"client gives up": func(t *testing.T, w *testNet) {
		var servers []*side
		w.onRequest = func() {
			c := w.listener.Next()
			w.after(10*latency, func() {
				if c.Err() == nil {
					servers = append(servers, w.accept(c))
				}
			})
		}
		client := w.dial()
		w.after(5*latency, func() { client.Close(w.now) })
		w.drain()
		client.expect(t)
		require.LessOrEqual(t, len(servers), 1)
		for _, s := range servers {
			s.expect(t, verbs.ErrDisconnected)
		}
	},
	"resolution": func(t *testing.T, w *testNet) {
		_, err := w.server.Serve(serverAddr, func(Query) (Answer, bool) { return Answer{QPN: 5}, true })
		require.NoError(t, err)
		got := w.resolve(nil)
		w.drain()
		got.expect(t, nil)
		require.EqualValues(t, 5, got.QPN)
	},
}

func session(t *testing.T, w *testNet, acceptAfter time.Duration, clientCloses, serverCloses bool) {
	var server *side
	requests := 0
	w.onRequest = func() {
		requests++
		w.after(acceptAfter, func() { server = w.accept(w.listener.Next()) })
	}
	client := w.dial()
	w.run(acceptAfter + 2*timers.GiveUp())
	client.expect(t, nil)
	server.expect(t, nil)
	ends := map[*side]bool{client: clientCloses, server: serverCloses}
	for _, s := range []*side{client, server} {
		if ends[s] {
			s.Close(w.now)
		}
	}
	w.drain()
	require.Equal(t, 1, requests)
	for s, closed := range ends {
		if closed {
			s.expect(t, nil)
			require.ErrorIs(t, s.Err(), net.ErrClosed)
		} else {
			s.expect(t, nil, verbs.ErrDisconnected)
		}
	}
}

func TestEachMessageLostDuplicatedAndDelayed(t *testing.T) {
	faults := map[string][]time.Duration{
		"lost":                          nil,
		"duplicated":                    {latency, latency},
		"duplicated late":               {latency, 3 * timers.ResponseTimeout},
		"duplicated after all":          {latency, 10 * time.Second},
		"delayed a little":              {3 * latency},
		"delayed past a retransmission": {5 * timers.ResponseTimeout / 2},
		"delayed past the end":          {10 * time.Second},
	}
	kinds := map[string]bool{}
	for name, scenario := range scenarios {
		clean := newTestNet(t)
		scenario(t, clean)
		for n, victim := range clean.sent {
			kinds[kind(victim)] = true
			for fault, delays := range faults {
				t.Run(fmt.Sprintf("%s/%d %s %s", name, n, kind(victim), fault), func(t *testing.T) {
					w := newTestNet(t)
					w.fault = func(mad.Message) []time.Duration {
						if len(w.sent) == n+1 {
							return delays
						}
						return []time.Duration{latency}
					}
					scenario(t, w)
				})
			}
		}
	}
	assert.Len(t, kinds, 9, "kinds of message that were tried")
}

func TestRandomLossAndReordering(t *testing.T) {
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(200) {
				w, random := newTestNet(t), rand.New(rand.NewPCG(seed, 0))
				w.fault = func(mad.Message) (delays []time.Duration) {
					for range [10]int{0, 1, 1, 1, 1, 1, 1, 1, 1, 2}[random.IntN(10)] {
						delays = append(delays, time.Duration(random.Int64N(int64(2*timers.ResponseTimeout))))
					}
					return delays
				}
				scenario(t, w)
			}
		})
	}
}
