package guarantees

import (
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	simulatedSeeds   = 12
	simulatedTimeout = 2 * time.Second
	// searchSteps bounds the search that confirms a refusal.
	searchSteps = 20000
)

// simulatedCounts say how much the seeds have shown.
type simulatedCounts struct {
	Granted, Refused, Unconfirmed, Survivals, Faults, Shared int
}

func TestRandomFabrics(t *testing.T) {
	var counts simulatedCounts
	seeds := testsize.FewerIfSlow(simulatedSeeds) * *scale
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { testFabric(t, seed, &counts) })
		})
	}
	t.Logf("%d seeds: %+v", seeds, counts)
	if allSeedsRan() && seeds >= simulatedSeeds {
		assert.GreaterOrEqual(t, counts.Survivals, 2*seeds, "grants of Survive")
		assert.GreaterOrEqual(t, counts.Refused, 2*seeds, "refusals")
		assert.GreaterOrEqual(t, counts.Shared, seeds/4, "grants whose paths share what limits them")
		assert.LessOrEqual(t, counts.Unconfirmed, counts.Refused/50, "refusals with too many sets to try")
	}
}

// A simulation is the test of one fabric.
type simulation struct {
	*fabric
	t      *testing.T
	counts *simulatedCounts
	// paths are those that were listed as reachable, and traces has each under its name.
	paths  []provider.Path
	traces map[string]*trace
	// distinct has, without repeats, the traces of the paths whose routes the library knows.
	distinct pathSet
}

func testFabric(t *testing.T, seed uint64, counts *simulatedCounts) {
	s := &simulation{fabric: newFabric(seed), t: t, counts: counts, traces: map[string]*trace{}}
	defer s.Close()
	defer func() {
		if t.Failed() {
			t.Log(s.fabric)
		}
	}()
	config := conn.ListenConfig{Providers: s.b.Providers(), FailureTimeout: simulatedTimeout}
	l, err := config.Listen(t.Context(), "rdma", ":7471")
	require.NoError(t, err)
	defer l.Close()
	s.list(l)
	go serveEcho(l)

	if len(s.paths) == 0 {
		require.Zero(t, maxFlow(s.edges, "a", "b"), "no path was listed between hosts that are joined")
		return
	}
	kinds := []qos.Domains{qos.Port, qos.Device, qos.Switch, qos.Cable}
	s.random.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
	combination := kinds[0].And(kinds[1 : 2+s.random.IntN(3)]...)
	for _, survive := range append(kinds, combination, "") {
		s.raiseBandwidth(survive)
	}
	s.checkRandomSets(kinds)
}

// list asks for the paths, and traces each one that is reachable.
func (s *simulation) list(l net.Listener) {
	config := pathsel.Config{Providers: s.a.Providers()}
	if s.config.Kind == simfabric.Ethernet {
		config.FlowLabels = pick(s.random, 0, 0, 2, 3)
	}
	for _, p := range s.b.Ports() {
		config.Addrs = append(config.Addrs, p.Addr())
	}
	paths, _ := config.Enumerate(s.t.Context(), "rdma", netip.AddrPortFrom(config.Addrs[0], 7471).String())
	for _, p := range paths {
		if !p.Reachable.Value {
			continue
		}
		s.paths = append(s.paths, p)
		seen := s.trace(l, p)
		if p.MiddleUnseen {
			require.True(s.t, config.FlowLabels > 0 && p.FlowLabel != 0, "the route of %v is unknown", p)
			s.traces[p.String()] = seen
			continue
		}
		i := slices.IndexFunc(s.distinct, func(t *trace) bool {
			return slices.Equal(t.routes[0], seen.routes[0]) && slices.Equal(t.routes[1], seen.routes[1])
		})
		if i < 0 {
			i = len(s.distinct)
			s.distinct = append(s.distinct, seen)
		}
		s.traces[p.String()] = s.distinct[i]
	}
}

func (s *simulation) dial(paths ...provider.Path) *conn.Conn {
	d := conn.Dialer{Providers: s.a.Providers(), Paths: pathsel.Use(paths...), FailureTimeout: simulatedTimeout}
	c, err := d.Dial("rdma", paths[0].Target)
	require.NoError(s.t, err, "dialing %v", pathList(paths))
	return c.(*conn.Conn)
}

// trace sends each way on a path, and sees which links' counters move.
func (s *simulation) trace(l net.Listener, p provider.Path) *trace {
	const size = 2048 // well above all other traffic
	client := s.dial(p)
	defer client.Close()
	server, err := l.Accept()
	require.NoError(s.t, err)
	defer server.Close()

	var seen trace
	ends := []net.Conn{client, server}
	data, before := make([]byte, size), make([]int64, len(s.lanes))
	for direction, sender := range ends {
		for i, lane := range s.lanes {
			before[i] = lane.Stats().Bytes
		}
		_, err = sender.Write(data)
		require.NoError(s.t, err)
		_, err = io.ReadFull(ends[1-direction], data)
		require.NoError(s.t, err)
		for i, lane := range s.lanes {
			if lane.Stats().Bytes-before[i] >= size {
				seen.routes[direction] = append(seen.routes[direction], lane.edges...)
				seen.components = append(seen.components, lane.components...)
			}
		}
	}
	require.Positive(s.t, maxFlow(seen.routes[0], "a", "b"), "the route of %v has a gap", p)
	require.Positive(s.t, maxFlow(seen.routes[1], "b", "a"), "the route back of %v has a gap", p)

	// On InfiniBand, both ends send no faster than the slowest cable towards the listener.
	forward, back := slowest(seen.routes[0]), slowest(seen.routes[1])
	if s.config.Kind == simfabric.InfiniBand && forward < back {
		seen.routes[1] = append(seen.routes[1], &edge{gbps: forward})
	}
	return &seen
}

// slowest returns the speed of a route's slowest cable.
func slowest(r route) int64 {
	gbps := int64(math.MaxInt64)
	for _, e := range r {
		if e.cable {
			gbps = min(gbps, e.gbps)
		}
	}
	return gbps
}

func (s *simulation) tracesOf(paths []provider.Path) pathSet {
	var set pathSet
	for _, p := range paths {
		require.Contains(s.t, s.traces, p.String(), "a path was chosen that was not listed")
		set = append(set, s.traces[p.String()])
	}
	return set
}

// raiseBandwidth asks first for no bandwidth, and then each time for a little more than
// the last grant really has, until that is refused. The last grant must therefore be
// the best that any set could be.
func (s *simulation) raiseBandwidth(survive qos.Domains) {
	failures := s.componentsOf(survive)
	need := qos.Requirements{Survive: survive}
	need.Prefer.Stripe = s.random.IntN(4) == 0
	for {
		chosen, err := pathsel.Select(s.paths, need)
		if err != nil {
			s.checkRefusal(need, failures, err)
			if need.MinBandwidth > 0 {
				return
			}
			need.MinBandwidth = qos.Mbps // now more than two paths may be taken
			continue
		}
		s.checkGrant(need, failures, chosen)

		known := slices.DeleteFunc(slices.Clone(chosen), hasUnknownRoute)
		need.MinBandwidth = max(need.MinBandwidth, s.tracesOf(known).worstBandwidth(failures))
		_, err = pathsel.Select(s.paths, need)
		require.NoError(s.t, err, "%v was refused, and these have it:%v", need, pathList(chosen))
		need.MinBandwidth += qos.Mbps
	}
}

func (s *simulation) checkRefusal(need qos.Requirements, failures []*component, err error) {
	s.counts.Refused++
	require.ErrorAs(s.t, err, new(*pathsel.NoPathError))
	search := search{rate: need.MinBandwidth, failures: failures, size: maxPaths, steps: searchSteps}
	if need.MinBandwidth == 0 {
		// Survive by itself is documented to take a pair.
		search.rate, search.size = 1, 2
	}
	var found pathList
	for _, t := range search.find(nil, s.distinct) {
		i := slices.IndexFunc(s.paths, func(p provider.Path) bool { return s.traces[p.String()] == t })
		found = append(found, s.paths[i])
	}
	if found != nil {
		s.t.Fatalf("%v was refused, and these of %d paths meet it:%v\n%v", need, len(s.paths), found, err)
	}
	if search.steps < 0 {
		s.counts.Unconfirmed++
	}
}

// hasUnknownRoute reports whether p is a variant made for Config.FlowLabels. The library
// cannot tell where its label leads, so a refusal need not count on it.
func hasUnknownRoute(p provider.Path) bool { return p.MiddleUnseen }

func (s *simulation) checkGrant(need qos.Requirements, failures []*component, chosen pathList) {
	s.counts.Granted++
	require.LessOrEqual(s.t, len(chosen), maxPaths)
	set := s.tracesOf(chosen)
	has := set.bandwidth()
	require.GreaterOrEqual(s.t, has, need.MinBandwidth, "%v was granted:%v", need, chosen)
	s.checkCapacity(chosen, "", has)
	var sum qos.Rate
	for _, t := range set {
		sum += pathSet{t}.bandwidth()
	}
	if has < sum {
		s.counts.Shared++
	}
	if need.Survive == "" {
		return
	}

	s.survive(need, failures, chosen)
	for _, c := range failures {
		left := set.without(c).bandwidth()
		require.GreaterOrEqual(s.t, left, max(need.MinBandwidth, 1), "%v was granted, and %v fails:%v", need, c, chosen)
		has = min(has, left)
	}
	s.checkCapacity(chosen, need.Survive, has)
}

// checkCapacity compares the library's figure for some paths with the exact one, and
// with the most that any routes could carry.
func (s *simulation) checkCapacity(paths pathList, survive qos.Domains, exact qos.Rate) {
	capacity, err := pathsel.CapacityOf(paths, survive)
	require.NoError(s.t, err)
	figure := capacity.Bandwidth.Value
	require.LessOrEqual(s.t, figure, maxFlow(s.edges, "a", "b"), "towards the listener, on%v", paths)
	require.LessOrEqual(s.t, figure, maxFlow(s.edges, "b", "a"), "from the listener, on%v", paths)
	if slices.ContainsFunc(paths, hasUnknownRoute) {
		require.LessOrEqual(s.t, figure, exact, "surviving %q on%v", survive, paths)
		return
	}
	require.Equal(s.t, exact.String(), figure.String(), "surviving %q on%v", survive, paths)
	require.False(s.t, capacity.SharingUnseen, "on%v", paths)
}

// checkRandomSets checks the figures of sets that Select would not have chosen.
func (s *simulation) checkRandomSets(kinds []qos.Domains) {
	for range 8 {
		var paths pathList
		order := s.random.Perm(len(s.paths))
		for _, i := range order[:1+s.random.IntN(min(len(order), maxPaths))] {
			paths = append(paths, s.paths[i])
		}
		survive := pick(s.random, "", pick(s.random, kinds...))
		s.checkCapacity(paths, survive, s.tracesOf(paths).worstBandwidth(s.componentsOf(survive)))
	}
}

// survive makes each component fail in turn, beneath one stream that is carrying data.
func (s *simulation) survive(need qos.Requirements, failures []*component, chosen pathList) {
	s.counts.Survivals++
	c := s.dial(chosen...)
	defer c.Close()
	for i, component := range failures {
		s.counts.Faults++
		fault := pick(s.random, component.faults...)
		about := []any{"%v was granted, and %v is %s:%v", need, component, fault.name, chosen}
		data := conntest.Bytes(byte(i), 16<<10)

		// The fault comes at some point in the first echo, and lasts throughout the second.
		echoed := make(chan error, 1)
		go func() { echoed <- conntest.Echo(c, data[len(data)/2:]) }()
		time.Sleep(time.Duration(s.random.Int64N(int64(8 * linkDelay))))
		fault.do()
		require.NoError(s.t, <-echoed, about...)
		time.Sleep(pick(s.random, 0, 0, simulatedTimeout/4, simulatedTimeout*3/2))
		require.NoError(s.t, conntest.Echo(c, data[:len(data)/2]), about...)
		require.GreaterOrEqual(s.t, s.tracesOf(working(c)).bandwidth(), need.MinBandwidth, about...)

		fault.undo()
		time.Sleep(100 * time.Millisecond) // for the listener to notice an adapter that is back
		deadline := time.Now().Add(time.Minute)
		for len(working(c)) < len(chosen) {
			require.True(s.t, time.Now().Before(deadline), "%v is mended, and a path stays lost: %+v", component, c.Info().Paths)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

// working returns the paths that c could send on now.
func working(c *conn.Conn) []provider.Path {
	var paths []provider.Path
	for _, p := range c.Info().Paths {
		if p.State != conn.PathDown && p.State != conn.PathSuspect {
			paths = append(paths, p.Path)
		}
	}
	return paths
}
