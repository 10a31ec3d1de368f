//go:build lab && linux

package sa

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/test/lab/ibfabric"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A countingTransport counts the PathRecord queries that are sent.
type countingTransport struct {
	Transport
	paths atomic.Int32
}

func (c *countingTransport) Send(b []byte) error {
	if m, _ := samad.Parse(b); m.Attribute == samad.AttrPath {
		c.paths.Add(1)
	}
	return c.Transport.Send(b)
}

// onH1 runs test with a client of OpenSM, and the query from h1 to h2.
func onH1(t *testing.T, test func(t *testing.T, c *Client, q Query)) {
	ibfabric.Run(t, "h1", func(t *testing.T) {
		port, err := umad.Open(ibfabric.Device, 1)
		require.NoError(t, err)
		c := New(&countingTransport{Transport: port})
		defer c.Close()
		test(t, c, Query{Source: ibfabric.GID(t, "h1", 1), Destination: ibfabric.GID(t, "h2", 1)})
	})
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, 5*time.Millisecond, what)
}

// ibtracert returns the switches from one LID to another, without their rates.
func ibtracert(t *testing.T, from, to uint16) (hops []provider.Hop) {
	out := ibfabric.Tool(t, "ibtracert", fmt.Sprint(from), fmt.Sprint(to))
	for _, m := range regexp.MustCompile(`\[(\d+)\] -> (\w+) port \{(\w+)\}\[(\d+)\] lid \S+ "(.*)"`).FindAllStringSubmatch(out, -1) {
		if len(hops) > 0 {
			hops[len(hops)-1].Out, _ = strconv.Atoi(m[1])
		}
		if m[2] == "switch" {
			guid, _ := strconv.ParseUint(m[3], 0, 64)
			in, _ := strconv.Atoi(m[4])
			hops = append(hops, provider.Hop{GUID: guid, Name: m[5], In: in})
		}
	}
	require.NotEmpty(t, hops, out)
	return hops
}

func TestLabAllPathsWithIbtracertsRoutes(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		traced := map[[2]uint16][]provider.Hop{}
		compare := func(from, to uint16, hops []provider.Hop) {
			key := [2]uint16{from &^ 3, to}
			if traced[key] == nil {
				traced[key] = ibtracert(t, from, to)
			}
			for i := range hops {
				hops[i].Rate = 0
			}
			assert.Equal(t, traced[key], hops)
		}
		// OpenSM finds no links by the LIDs of leaf2, leaf3 and spine2.
		for _, port := range []int{1, 2} {
			q.Source, q.Destination = ibfabric.GID(t, "h1", port), ibfabric.GID(t, "h2", port)
			paths, pairs := mustList(t, c, q), map[[2]uint16]bool{}
			require.Len(t, paths, 16)
			for _, p := range paths {
				ib := p.InfiniBand
				pairs[[2]uint16{ib.SourceLID, ib.DestinationLID}] = true
				compare(ib.SourceLID, ib.DestinationLID, ib.Forward)
				compare(ib.DestinationLID, ib.SourceLID, ib.Return)
				assert.Empty(t, p.Notes)
				assert.False(t, p.Latency.Known())
			}
			assert.Len(t, pairs, 16)
		}
	})
}

func TestLabClassesGetThePolicysServiceLevels(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		for level, class := range []qos.Class{qos.DefaultClass, qos.LowLatency, qos.Bulk, qos.Background} {
			byClass, byService := q, q
			byClass.QoSClass, byService.ServiceID = class.QoSClass(), ServiceID(7000+uint16(level))
			for _, q := range []Query{byClass, byService} {
				paths := mustList(t, c, q)
				require.Len(t, paths, 16)
				for _, p := range paths {
					assert.EqualValues(t, level, p.InfiniBand.ServiceLevel, class)
					assert.Equal(t, reported([]int{2048, 1024, 2048, 512}[level]), p.MTU, class)
					assert.EqualValues(t, []int{18, 8, 16, 18}[level], p.InfiniBand.PacketLifetime, class)
					assert.Equal(t, class == qos.Background, p.Bandwidth.Value == 10*qos.Gbps, class)
				}
			}
		}
	})
}

func TestLabBandwidthIsTheNarrowestLinkEitherWay(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		cases := map[[2]bool]int{}
		for _, p := range mustList(t, c, q) {
			out, back := p.InfiniBand.Forward[1].Name == "spine2", p.InfiniBand.Return[1].Name == "spine2"
			cases[[2]bool{out, back}]++
			rate := map[bool]qos.Rate{true: 25 * qos.Gbps, false: 100 * qos.Gbps}
			assert.Equal(t, rate[out], p.InfiniBand.Rate)
			assert.Equal(t, reported(rate[out || back]), p.Bandwidth)
		}
		assert.Len(t, cases, 4)

		q.Destination = ibfabric.GID(t, "h4", 2)
		p := mustList(t, c, q)[0]
		assert.Equal(t, 40*qos.Gbps, p.InfiniBand.Forward[2].Rate)
		assert.Equal(t, reported(40*qos.Gbps), p.Bandwidth)
	})
}

func TestLabThousandDialsMakeOneQuery(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		var wg sync.WaitGroup
		start := time.Now()
		for range 1000 {
			wg.Go(func() {
				_, err := c.Route(t.Context(), base, q)
				assert.NoError(t, err)
			})
		}
		wg.Wait()
		// On a slow machine, the one query may time out and be retransmitted.
		assert.LessOrEqual(t, c.transport.(*countingTransport).paths.Load(), 1+2*int32(time.Since(start)/(firstTimeout*3/4)))
	})
}

func TestLabWatchSeesACutHostLink(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		kept := mustList(t, c, q)[0]
		var last atomic.Value
		defer c.Watch(func(change verbs.Change) {
			if change.Kind != verbs.PathChanged {
				last.Store(change)
			}
		})()
		want := verbs.Change{Kind: verbs.NeighbourChanged, Addr: base.Remote.Addr(), Down: true}

		ibfabric.Cut(t, "h2", 1)
		eventually(t, "the peer goes", func() bool { return last.Load() == want })
		require.ErrorIs(t, c.Check(kept), verbs.ErrStalePath)
		_, err := c.Paths(t.Context(), base, q)
		require.ErrorIs(t, err, verbs.ErrUnreachable)

		ibfabric.Restore(t, "h2", 1)
		want.Down = false
		eventually(t, "the peer returns", func() bool { return last.Load() == want })
		eventually(t, "its paths return", func() bool {
			paths, _ := c.Paths(t.Context(), base, q)
			return len(paths) == 16 && c.Check(kept) == nil
		})
	})
}

func TestLabWatchSeesACutSwitchLink(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		var kept provider.Path
		for _, p := range mustList(t, c, q) {
			if p.InfiniBand.Forward[1].Name == "spine1" {
				kept = p
			}
		}
		var changes atomic.Int32
		defer c.Watch(func(verbs.Change) { changes.Add(1) })()

		ibfabric.Cut(t, "leaf3", 1)
		eventually(t, "the kept path goes stale without a new listing", func() bool { return errors.Is(c.Check(kept), verbs.ErrStalePath) })
		assert.Positive(t, changes.Load())
		eventually(t, "all paths take the narrow link", func() bool {
			paths, err := c.Paths(t.Context(), base, q)
			for _, p := range paths {
				if p.Bandwidth.Value != 25*qos.Gbps || len(p.Notes) > 0 {
					return false
				}
			}
			return err == nil
		})

		ibfabric.Restore(t, "leaf3", 1)
		eventually(t, "the kept path is good again", func() bool { return c.Check(kept) == nil })
	})
}

func TestLabCloseUnsubscribes(t *testing.T) {
	onH1(t, func(t *testing.T, c *Client, q Query) {
		subscribed := func() bool { return strings.Contains(ibfabric.Tool(t, "saquery", "IIR"), q.Source.String()) }
		mustList(t, c, q)
		eventually(t, "OpenSM has a subscription", subscribed)
		require.NoError(t, c.Close())
		eventually(t, "OpenSM has none", func() bool { return !subscribed() })
	})
}
