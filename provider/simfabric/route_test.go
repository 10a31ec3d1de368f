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
func (r rig) crossed(n int, run func()) (names []string) {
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
func (r rig) listening(t *testing.T) (conntest.Setup, *conn.Listener, []provider.Path) {
	s := r.within(time.Second)
	s.Address = at(r.b, 0, 7471).String()
	return s, s.Listener(t), r.paths(t, at(r.b, 0, 7471), qos.DefaultClass)
}

// On InfiniBand the paths are what the administrator's records and tables say.
func TestPacketsTakeTheListedRoutes(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.LMC = 2
		r := tree(t, cfg, 4)
		s, l, paths := r.listening(t)
		var all []string
		for _, path := range paths {
			s.Dialer.Paths = onPath(path)
			require.Equal(t, spines(path), r.crossed(4, func() {
				client, server := s.Dial(t, l), conntest.Accept(t, l)
				require.Equal(t, spines(path), spines(server.Info().Path))
				exchange(t, client, server, 10_000)
			}), path)
			all = append(all, spines(path)...)
		}
		slices.Sort(all)
		require.Equal(t, []string{"spine1", "spine2", "spine3", "spine4"}, slices.Compact(all))
	})
}

func TestAPathReportsItsNarrowestLink(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.LMC = 1
		r := tree(t, cfg, 2)
		r.Switch("leaf2").LinkTo(r.Switch("spine2")).SetRate(40 * qos.Gbps)
		_, _, paths := r.listening(t)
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
		fault    func(r rig, spine *simfabric.Switch)
		survives bool
	}{
		"never rerouted":   {func(_ rig, s *simfabric.Switch) { s.Cut() }, false},
		"rerouted in time": {func(r rig, s *simfabric.Switch) { s.Cut(); time.Sleep(time.Second / 4); r.Reroute() }, true},
		"turned off":       {func(_ rig, s *simfabric.Switch) { s.Down() }, true},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, cfg simfabric.Config) {
				cfg.Faults.Delay = time.Millisecond
				r := tree(t, cfg, 3)
				s, _, _ := r.listening(t)
				s.Address = at(r.b, 0, 0).String()
				w, changes := busy(t, s, loads["requests"]), watch(t, r.a)
				spine := spines(w.ends[0].Info().Path)[0]
				if c.fault(r, r.Switch(spine)); !c.survives {
					w.requireLost(t)
					require.Empty(t, changes())
					return
				}
				require.Contains(t, changes(), verbs.Change{Kind: verbs.PathChanged})
				used := r.crossed(3, func() { time.Sleep(2 * time.Second) })
				w.requireAlive(t)
				require.NotContains(t, used, spine)
				require.Equal(t, used, spines(r.paths(t, at(r.b, 0, 7471), qos.DefaultClass)[0]))
			})
		})
	}
}

func TestAChangedLID(t *testing.T) {
	for _, end := range []string{"a", "b"} {
		bubble(t, end, func(t *testing.T) {
			r := tree(t, simfabric.Config{Kind: simfabric.InfiniBand, LMC: 1}, 2)
			s, l, old := r.listening(t)
			w := new(crowd)
			w.start(s.Dial(t, l), drain)
			w.start(conntest.Accept(t, l), drain)
			changes, port := watch(t, r.a), r.Host(end).Port(0)
			before := port.LID()

			port.ChangeLID()
			require.NotEqual(t, before, port.LID())
			require.Zero(t, port.LID()%2, "LIDs are aligned")
			synctest.Wait()
			client := s.Dial(t, l) // The trap has emptied the cache.
			route := client.Info().Path.InfiniBand
			require.Equal(t, [2]uint16{r.a.Port(0).LID(), r.b.Port(0).LID()}, [2]uint16{route.SourceLID, route.DestinationLID})
			exchange(t, client, conntest.Accept(t, l), 1000)

			w.requireLost(t)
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
		r := pair(t, simfabric.Config{Kind: simfabric.InfiniBand}, 1)
		s, l, _ := r.listening(t)
		exchange(t, s.Dial(t, l), conntest.Accept(t, l), 10)
		r.uplink().Cut()
		r.b.Port(0).ChangeLID()
		r.uplink().Mend()

		_, err := s.Dialer.Dial(s.Network, s.Address)
		require.ErrorIs(t, err, conn.ErrUnreachable)
		time.Sleep(time.Minute)
		exchange(t, s.Dial(t, l), conntest.Accept(t, l), 10)
	})
}

func TestOnlyMatchingRailsConnect(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		r := pair(t, cfg, 2)
		s := r.within(time.Second)
		s.Address = at(r.b, 1, 7471).String()
		l := s.Listener(t)
		for _, path := range r.paths(t, at(r.b, 1, 7471), qos.DefaultClass) {
			require.Equal(t, path.Local != r.a.Port(1).Addr(), path.Reachable.Known() && !path.Reachable.Value, path)
		}
		exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)

		s.Dialer.Source = r.a.Port(0).Addr()
		_, err := s.Dialer.Dial(s.Network, s.Address)
		require.ErrorIs(t, err, conn.ErrUnreachable)
		require.Zero(t, r.uplink().Stats().Packets)
	})
}

func TestAClassIsOnTheWireBothWays(t *testing.T) {
	onBoth(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.ServiceLevels = map[uint16]uint8{qos.Bulk.QoSClass(): 9}
		r := pair(t, cfg, 1)
		type mark struct {
			from         *simfabric.Port
			level, class uint8
		}
		seen := map[mark]bool{}
		r.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
			seen[mark{p.From, p.ServiceLevel, p.TrafficClass}] = true
			return pass
		})
		s := r.streams()
		s.Dialer.Class = qos.Bulk
		client, server := s.Pair(t)
		for _, c := range []*conn.Conn{client, server} {
			require.True(t, c.Info().ClassApplied, "%q", c.Info().Unapplied)
		}
		exchange(t, client, server, 10_000)
		requireNothingLeft(t, r)

		level, class := uint8(0), qos.Bulk.TrafficClass()
		if cfg.Kind == simfabric.InfiniBand {
			level, class = 9, 0
		}
		require.Equal(t, map[mark]bool{{r.a.Port(0), level, class}: true, {r.b.Port(0), level, class}: true}, seen)
	})
}
