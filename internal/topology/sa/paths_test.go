package sa

import (
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestPathHasRoutesFiguresAndComponents(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
		paths := mustList(t, c, to(far))
		requireAll(t, s, paths)

		const g = qos.Gbps
		component := func(kind qos.Domains, side qos.Side, name string) qos.Component {
			return qos.Component{Kind: kind, Side: side, Name: name, Source: qos.Reported}
		}
		want := base
		want.MTU, want.Bandwidth = reported(4096), reported(25*g)
		want.Components = []qos.Component{
			component(qos.Port, qos.Local, "0x0000000000010000/1"),
			component(qos.Device, qos.Local, "0x0000000000010000"),
			component(qos.Port, qos.Remote, "0x0000000000010005/1"),
			component(qos.Device, qos.Remote, "0x0000000000010005"),
			component(qos.Switch, qos.Fabric, "leaf0 (0x0000000000000003)"),
			component(qos.Switch, qos.Fabric, "spine0 (0x0000000000000001)"),
			component(qos.Switch, qos.Fabric, "leaf2 (0x0000000000000005)"),
			component(qos.Switch, qos.Fabric, "spine1 (0x0000000000000002)"),
		}
		const leaf0, leaf2 = "leaf0 (0x0000000000000003)", "leaf2 (0x0000000000000005)"
		const spine0, spine1 = "spine0 (0x0000000000000001)", "spine1 (0x0000000000000002)"
		for _, name := range []string{
			"0x0000000000010000/1 - " + leaf0 + ":3", leaf0 + ":1 - " + spine0 + ":1", leaf2 + ":1 - " + spine0 + ":3",
			"0x0000000000010005/1 - " + leaf2 + ":4", leaf2 + ":2 - " + spine1 + ":3", leaf0 + ":2 - " + spine1 + ":1",
		} {
			want.Components = append(want.Components, component(qos.Cable, qos.Fabric, name))
		}
		local, remote, cables := want.Components[0], want.Components[2], want.Components[8:]
		want.Limits = []provider.Limit{
			{Component: local, Rate: reported(100 * g)},
			{Component: cables[1], From: leaf0, Rate: reported(100 * g)},
			{Component: cables[2], From: spine0, Rate: reported(100 * g)},
			{Component: remote, Rate: reported(100 * g)},
			{Component: remote, Return: true, Rate: reported(100 * g)},
			{Component: cables[4], Return: true, From: leaf2, Rate: reported(25 * g)},
			{Component: cables[5], Return: true, From: spine1, Rate: reported(100 * g)},
			{Component: local, Return: true, Rate: reported(100 * g)},
		}
		want.InfiniBand = &provider.InfiniBandPath{
			SourceGID: hostGID(0), DestinationGID: hostGID(far), SourceLID: 1025, DestinationLID: 1034,
			PartitionKey: 0xffff, MTU: 4096, Rate: 100 * g, PacketLifetime: 18,
			Forward: []provider.Hop{
				{GUID: 3, Name: "leaf0", In: 3, Out: 1, Rate: 100 * g},
				{GUID: 1, Name: "spine0", In: 1, Out: 3, Rate: 100 * g},
				{GUID: 5, Name: "leaf2", In: 1, Out: 4, Rate: 100 * g},
			},
			Return: []provider.Hop{
				{GUID: 5, Name: "leaf2", In: 4, Out: 2, Rate: 25 * g},
				{GUID: 2, Name: "spine1", In: 3, Out: 1, Rate: 100 * g},
				{GUID: 3, Name: "leaf0", In: 2, Out: 3, Rate: 100 * g},
			},
		}
		assert.Equal(t, want, paths[3])

		first, err := c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		paths[0].InfiniBand.Forward, paths[0].InfiniBand.Return = nil, nil
		assert.Equal(t, paths[0].InfiniBand, first.InfiniBand)
		assert.False(t, first.Bandwidth.Known())
	})
}

func TestPolicyGoesByClassAndServiceID(t *testing.T) {
	simulate(t, 0, func(t *testing.T, _ *subnet, c *Client) {
		q := to(far)
		q.QoSClass, q.PartitionKey = 2, 0x8001
		ib := mustList(t, c, q)[0].InfiniBand
		assert.Equal(t, [3]uint16{2, 2, 0x8001}, [3]uint16{uint16(ib.ServiceLevel), ib.QoSClass, ib.PartitionKey})

		q.ServiceID = ServiceID(7003)
		p := mustList(t, c, q)[0]
		assert.EqualValues(t, 9, p.InfiniBand.ServiceLevel)
		assert.Equal(t, reported(512), p.MTU)
		assert.Equal(t, reported(10*qos.Gbps), p.Bandwidth)
	})
}

func TestCallersComponentsAreKept(t *testing.T) {
	simulate(t, 1, func(t *testing.T, _ *subnet, c *Client) {
		named := base
		named.Components = append(make([]qos.Component, 0, 16), qos.Component{Kind: qos.Device, Name: "0000:3b:00"})
		paths, err := c.Paths(t.Context(), named, to(far))
		require.NoError(t, err)
		assert.Equal(t, named.Components[0], paths[0].Components[0])
		assert.Len(t, paths[0].Components, 7+4)
		assert.NotEqual(t, paths[0].Components, paths[1].Components)
	})
}

func TestNoPath(t *testing.T) {
	simulate(t, 0, func(t *testing.T, _ *subnet, c *Client) {
		_, err := c.Paths(t.Context(), base, to(99))
		require.ErrorIs(t, err, verbs.ErrUnreachable)
		_, err = c.Route(t.Context(), base, to(99))
		require.ErrorIs(t, err, verbs.ErrUnreachable)
		_, err = c.Paths(t.Context(), base, Query{Source: hostGID(0), Destination: base.Local})
		require.ErrorContains(t, err, "must be GIDs")
	})
}

func TestMorePathsThanTheLimit(t *testing.T) {
	simulate(t, 7, func(t *testing.T, _ *subnet, c *Client) {
		paths := mustList(t, c, to(1))
		require.Len(t, paths, maxPaths)
		assert.Equal(t, []string{"only the first 4096 of the subnet administrator's paths are listed"}, paths[0].Notes)
	})
}

func TestFallbackForCutTablesIsBounded(t *testing.T) {
	simulate(t, 5, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.reassemble(likeIbsim) })
		paths := mustList(t, c, to(1))
		assert.Len(t, paths, maxPairQueries)
		assert.Contains(t, paths[0].Notes[0], "only the first 256")
	})
}

// FuzzAnswers damages what the SA sends. The listing must end, whatever comes.
func FuzzAnswers(f *testing.F) {
	f.Add([]byte{})
	f.Add([]byte{0, 26, 1, 1, 31, 0, 2, 45, 1})
	f.Add([]byte{0, 44, 0xff, 3, 62, 1, 5, 60, 4, 9, 64, 0x7f})
	f.Fuzz(func(t *testing.T, damage []byte) {
		simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
			var mu sync.Mutex
			var count byte
			s.set(func() {
				s.fromSA = func(m *samad.Message) bool {
					mu.Lock()
					defer mu.Unlock()
					b := m.Marshal()
					for d := damage; len(d) >= 3; d = d[3:] {
						if d[0] == count {
							b[d[1]] = d[2]
						}
					}
					count++
					s.queue.Deliver(b)
					return false
				}
			})
			paths, err := c.Paths(t.Context(), base, to(far))
			require.Equal(t, err == nil, len(paths) > 0)
			s.Trap(samad.Notice{Trap: samad.TrapLinkState, LID: leafLID(0)})
			synctest.Wait()
		})
	})
}
