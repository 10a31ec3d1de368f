package simfabric_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// spines returns the spines that a path claims to cross, in order of name.
func spines(p provider.Path) (names []string) {
	for _, c := range p.Components {
		if strings.HasPrefix(c.Name, "spine") {
			names = append(names, c.Name)
		}
	}
	slices.Sort(names)
	return names
}

// crossed returns those of n spines that carry packets while run runs.
func crossed(r simtest.Rig, n int, run func()) (names []string) {
	count := func(i int) int64 {
		return r.Switch("leaf1").LinkTo(r.Switch(fmt.Sprint("spine", i+1))).Stats().Packets
	}
	synctest.Wait()
	var before []int64
	for i := range n {
		before = append(before, count(i))
	}
	run()
	for i := range n {
		if count(i) > before[i] {
			names = append(names, fmt.Sprint("spine", i+1))
		}
	}
	return names
}

// listening is streams on a fixed port, with the listener and the paths to it.
func listening(t *testing.T, r simtest.Rig) (conntest.Setup, *conn.Listener, []provider.Path) {
	s := r.SetupWithTimeout(time.Second)
	s.Address = simtest.Addr(r.B, 0, 7471).String()
	return s, s.Listener(t), listPaths(t, r, simtest.Addr(r.B, 0, 7471), qos.DefaultClass)
}

// On InfiniBand the paths are what the administrator's records and tables say.
func TestPacketsTakeTheListedRoutes(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.LMC = 2
		r := simtest.Tree(t, cfg, 4)
		s, l, paths := listening(t, r)
		var all []string
		for _, path := range paths {
			s.Dialer.Paths = onPath(path)
			require.Equal(t, spines(path), crossed(r, 4, func() {
				client, server := s.Dial(t, l), conntest.Accept(t, l)
				require.Equal(t, spines(path), spines(server.Info().Path))
				simtest.Exchange(t, client, server, 10_000)
			}), path)
			all = append(all, spines(path)...)
		}
		slices.Sort(all)
		require.Equal(t, []string{"spine1", "spine2", "spine3", "spine4"}, slices.Compact(all))
	})
}

func TestAPathReportsItsNarrowestLink(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.LMC = 1
		r := simtest.Tree(t, cfg, 2)
		r.Switch("leaf2").LinkTo(r.Switch("spine2")).SetRate(40 * qos.Gbps)
		_, _, paths := listening(t, r)
		require.Greater(t, len(paths), 1)
		for _, path := range paths {
			want := 100 * qos.Gbps
			if slices.Contains(spines(path), "spine2") {
				want = 40 * qos.Gbps
			}
			require.Equal(t, qos.Figure[qos.Rate]{Value: want, Source: qos.Reported}, path.Bandwidth)
		}
	})
}

func TestACutSpine(t *testing.T) {
	for name, c := range map[string]struct {
		fault    func(r simtest.Rig, spine *simfabric.Switch)
		survives bool
	}{
		"never rerouted":   {func(_ simtest.Rig, s *simfabric.Switch) { s.Cut() }, false},
		"rerouted in time": {func(r simtest.Rig, s *simfabric.Switch) { s.Cut(); time.Sleep(time.Second / 4); r.Reroute() }, true},
		"turned off":       {func(_ simtest.Rig, s *simfabric.Switch) { s.Down() }, true},
	} {
		t.Run(name, func(t *testing.T) {
			simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
				cfg.Faults.Delay = time.Millisecond
				r := simtest.Tree(t, cfg, 3)
				s, _, _ := listening(t, r)
				s.Address = simtest.Addr(r.B, 0, 0).String()
				w, changes := simtest.StartLoads(t, s, simtest.Loads["requests"]), watch(t, r.A)
				spine := spines(w.Ends[0].Info().Path)[0]
				c.fault(r, r.Switch(spine))
				if !c.survives {
					w.RequireLost(t)
					require.Empty(t, changes())
					return
				}
				require.Contains(t, changes(), verbs.Change{Kind: verbs.PathChanged})
				used := crossed(r, 3, func() { time.Sleep(2 * time.Second) })
				w.RequireAlive(t)
				require.NotContains(t, used, spine)
				require.Equal(t, used, spines(listPaths(t, r, simtest.Addr(r.B, 0, 7471), qos.DefaultClass)[0]))
			})
		})
	}
}

func TestAChangedLID(t *testing.T) {
	for _, end := range []string{"a", "b"} {
		simtest.Run(t, end, func(t *testing.T) {
			r := simtest.Tree(t, simfabric.Config{Kind: simfabric.InfiniBand, LMC: 1}, 2)
			s, l, old := listening(t, r)
			w := new(simtest.Group)
			w.Start(s.Dial(t, l), simtest.ReadForever)
			w.Start(conntest.Accept(t, l), simtest.ReadForever)
			changes, port := watch(t, r.A), r.Host(end).Port(0)
			before := port.LID()

			port.ChangeLID()
			require.NotEqual(t, before, port.LID())
			require.Zero(t, port.LID()%2, "LIDs are aligned")
			synctest.Wait()
			client := s.Dial(t, l) // The trap has emptied the cache.
			route := client.Info().Path.InfiniBand
			require.Equal(t, [2]uint16{r.A.Port(0).LID(), r.B.Port(0).LID()}, [2]uint16{route.SourceLID, route.DestinationLID})
			simtest.Exchange(t, client, conntest.Accept(t, l), 1000)

			w.RequireLost(t)
			require.Contains(t, changes(), verbs.Change{Kind: verbs.PathChanged})
			s.Dialer.Paths = onPath(old[0])
			_, err := s.Dialer.Dial(s.Network, s.Address)
			require.ErrorIs(t, err, conn.ErrStalePath)
		})
	}
}

// A trap can be lost, and the cache must not then hold a wrong path for over a minute.
func TestAChangedLIDWhoseTrapIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := simtest.Pair(t, simfabric.Config{Kind: simfabric.InfiniBand}, 1)
		s, l, _ := listening(t, r)
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 10)
		r.Uplink().Cut()
		r.B.Port(0).ChangeLID()
		r.Uplink().Mend()

		_, err := s.Dialer.Dial(s.Network, s.Address)
		require.ErrorIs(t, err, conn.ErrUnreachable)
		time.Sleep(time.Minute)
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 10)
	})
}

func TestOnlyMatchingRailsConnect(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 2)
		s := r.SetupWithTimeout(time.Second)
		s.Address = simtest.Addr(r.B, 1, 7471).String()
		l := s.Listener(t)
		for _, path := range listPaths(t, r, simtest.Addr(r.B, 1, 7471), qos.DefaultClass) {
			require.Equal(t, path.Local != r.A.Port(1).Addr(), path.Reachable.Known() && !path.Reachable.Value, path)
		}
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)

		s.Dialer.Source = r.A.Port(0).Addr()
		_, err := s.Dialer.Dial(s.Network, s.Address)
		require.ErrorIs(t, err, conn.ErrUnreachable)
		require.Zero(t, r.Uplink().Stats().Packets)
	})
}

func TestAClassIsOnTheWireBothWays(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.ServiceLevels = map[uint16]uint8{qos.Bulk.QoSClass(): 9}
		r := simtest.Pair(t, cfg, 1)
		type mark struct {
			from         *simfabric.Port
			level, class uint8
		}
		seen := map[mark]bool{}
		r.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
			seen[mark{p.From, p.ServiceLevel, p.TrafficClass}] = true
			return pass
		})
		s := r.Setup()
		s.Dialer.Class = qos.Bulk
		client, server := s.Pair(t)
		for _, c := range []*conn.Conn{client, server} {
			require.True(t, c.Info().ClassApplied, "%q", c.Info().Unapplied)
		}
		simtest.Exchange(t, client, server, 10_000)
		simtest.RequireNothingLeft(t, r)

		level, class := uint8(0), qos.Bulk.TrafficClass()
		if cfg.Kind == simfabric.InfiniBand {
			level, class = 9, 0
		}
		require.Equal(t, map[mark]bool{{r.A.Port(0), level, class}: true, {r.B.Port(0), level, class}: true}, seen)
	})
}
