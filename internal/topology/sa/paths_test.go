package sa

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// requireAll checks that paths has every pair of LIDs once, each with its routes.
func requireAll(t *testing.T, s *subnet, paths []provider.Path) {
	t.Helper()
	pairs := map[[2]uint16]bool{}
	for _, p := range paths {
		ib := p.InfiniBand
		pairs[[2]uint16{ib.SourceLID, ib.DestinationLID}] = true
		require.Empty(t, p.Notes)
		require.Equal(t, fmt.Sprint("spine", ib.DestinationLID%2), ib.Forward[1].Name)
		require.Equal(t, fmt.Sprint("spine", ib.SourceLID%2), ib.Return[1].Name)
	}
	require.Len(t, pairs, len(paths))
	require.Equal(t, 1<<(2*s.lmc), len(paths))
}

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
		assert.Len(t, paths[0].Components, 7)
		assert.NotEqual(t, paths[0].Components, paths[1].Components)
	})
}

func TestPathToItselfCrossesNoSwitch(t *testing.T) {
	simulate(t, 0, func(t *testing.T, _ *subnet, c *Client) {
		p := mustList(t, c, to(0))[0]
		assert.Equal(t, []provider.Hop{}, p.InfiniBand.Forward)
		assert.Empty(t, p.Notes)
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

func TestMultiPacketAnswers(t *testing.T) {
	for _, lmc := range []uint8{0, 1, 2, 4, 6} {
		simulate(t, lmc, func(t *testing.T, s *subnet, c *Client) {
			requireAll(t, s, mustList(t, c, to(far)))
			assert.LessOrEqual(t, s.Requests(samad.AttrPath), 2)
		})
	}
}

func TestMorePathsThanTheLimit(t *testing.T) {
	simulate(t, 7, func(t *testing.T, _ *subnet, c *Client) {
		paths := mustList(t, c, to(1))
		require.Len(t, paths, maxPaths)
		assert.Equal(t, []string{"only the first 4096 of the subnet administrator's paths are listed"}, paths[0].Notes)
	})
}

func TestMultiPacketAnswersSurviveLossAndDuplication(t *testing.T) {
	for seed := range uint64(20) {
		simulate(t, 3, func(t *testing.T, s *subnet, c *Client) {
			var mu sync.Mutex
			random := rand.New(rand.NewPCG(seed, 0))
			oneIn := func(n int, m *samad.Message) bool {
				mu.Lock()
				defer mu.Unlock()
				return m.RMPP.Flags != 0 && random.IntN(n) == 0
			}
			s.set(func() {
				s.up = func(m *samad.Message) bool { return !oneIn(16, m) }
				s.down = func(m *samad.Message) bool {
					if oneIn(16, m) {
						s.deliver(*m)
					}
					return !oneIn(16, m)
				}
			})
			requireAll(t, s, mustList(t, c, to(far)))
		})
	}
}

func TestAbortedAnswerIsAskedForAgain(t *testing.T) {
	simulate(t, 2, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() {
			s.down = func(m *samad.Message) bool {
				if m.RMPP.Segment == 3 && s.Requests(samad.AttrPath) == 1 {
					m.RMPP.Type = samad.RMPPAbort
				}
				return true
			}
		})
		requireAll(t, s, mustList(t, c, to(far)))
		assert.Equal(t, 2, s.Requests(samad.AttrPath))
	})
}

// whole has the subnet gather each table itself, as the kernel does, and pass
// on what finish makes of it.
func (s *subnet) whole(finish func(*samad.Message)) {
	var mu sync.Mutex
	tables := map[uint64]samad.Message{}
	s.down = func(m *samad.Message) bool {
		if m.RMPP.Flags == 0 {
			return true
		}
		mu.Lock()
		table := tables[m.TID]
		if m.RMPP.Flags&samad.First != 0 {
			table = *m
			table.Data = nil
		}
		table.Data = append(table.Data, m.Payload()...)
		tables[m.TID] = table
		mu.Unlock()
		if m.RMPP.Flags&samad.Last == 0 {
			s.Handle(firstHostLID, m.Ack(m.RMPP.Segment, m.RMPP.Segment+1).Marshal())
			return false
		}
		*m = table
		finish(m)
		return true
	}
}

// likeIbsim cuts a table to one packet, whose end is garbage.
func likeIbsim(m *samad.Message) {
	m.RMPP, m.Data = samad.RMPP{Flags: samad.Active}, m.Data[:min(len(m.Data), samad.DataLen)]
	for i := intactData; i < len(m.Data); i++ {
		m.Data[i] = 3
	}
}

func TestTablesOfOtherTransports(t *testing.T) {
	for name, tt := range map[string]struct {
		finish  func(*samad.Message)
		queries int
	}{
		"put together by the kernel": {func(*samad.Message) {}, 1},
		"cut by ibsim":               {likeIbsim, 1 + 14},
		"trimmed by the SA": {func(m *samad.Message) {
			m.Data = m.Data[:3*m.Stride]
			*m = m.Segment(1)
		}, 1 + 13},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 2, func(t *testing.T, s *subnet, c *Client) {
				s.set(func() { s.whole(tt.finish) })
				requireAll(t, s, mustList(t, c, to(far)))
				assert.Equal(t, tt.queries, s.Requests(samad.AttrPath))
			})
		})
	}
}

func TestFallbackForCutTablesIsBounded(t *testing.T) {
	simulate(t, 5, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.whole(likeIbsim) })
		paths := mustList(t, c, to(1))
		assert.Len(t, paths, maxPairQueries)
		assert.Contains(t, paths[0].Notes[0], "only the first 256")
	})
}

// hideSwitchLinks has the SA find no link by the LID of a switch.
func hideSwitchLinks(m *samad.Message) bool {
	if link, _ := samad.Decode[samad.LinkRecord](m.Data); m.Attribute == samad.AttrLink && m.Mask&samad.LinkFromLID != 0 && link.FromLID < firstHostLID {
		m.Data = samad.Encode(samad.LinkRecord{})
	}
	return true
}

func TestLargeFabricNeedsFewRecords(t *testing.T) {
	// With 64 leaves, the whole link table would be 41 KiB, and the node table 280 KiB.
	const hostsPerLeaf = 39
	for name, tt := range map[string]struct {
		prepare                 func(*subnet)
		leaves, requests, bytes int
	}{
		"a sound SA":        {func(*subnet) {}, 64, 33, 10 << 10},
		"OpenSM's link bug": {func(s *subnet) { s.up = hideSwitchLinks }, 64, 40, 40 << 10},
		"and cut tables":    {func(s *subnet) { s.up = hideSwitchLinks; s.whole(likeIbsim) }, 8, 60, 20 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSubnet(tt.leaves, hostsPerLeaf, 1)
				c := s.connect(t)
				s.set(func() { tt.prepare(s) })
				q := Query{Source: hostGID(tt.leaves / 2 * hostsPerLeaf), Destination: hostGID(tt.leaves*hostsPerLeaf - 1)}
				requireAll(t, s, mustList(t, c, q))
				t.Log(s.requests(), "requests,", s.bytesDown, "bytes")
				assert.LessOrEqual(t, s.requests(), tt.requests)
				assert.LessOrEqual(t, s.bytesDown, tt.bytes)
			})
		})
	}
}

func TestUnknownRoutesAreNotedAndNameNoSwitch(t *testing.T) {
	refuse := func(a samad.Attribute) func(*samad.Message) bool {
		return func(m *samad.Message) bool {
			if m.Attribute == a {
				m.Status = samad.StatusDenied
			}
			return true
		}
	}
	forward := func(out uint8) func(*samad.Message) bool {
		return func(m *samad.Message) bool {
			if lft, err := samad.Decode[samad.LFTRecord](m.Data); err == nil && m.Attribute == samad.AttrLFT && lft.LID == spineLID(0) {
				for i := range lft.Ports {
					lft.Ports[i] = out
				}
				m.Data = samad.Encode(lft)
			}
			return true
		}
	}
	for note, down := range map[string]func(*samad.Message) bool{
		"NodeRecord query: request denied":  refuse(samad.AttrNode),
		"LinkRecord query: request denied":  refuse(samad.AttrLink),
		"TableRecord query: request denied": refuse(samad.AttrLFT),
		"is a loop":                         forward(1),
		"has no route":                      forward(samad.NoPort),
		"no link was found at port 9":       forward(9),
	} {
		simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
			s.set(func() { s.down = down })
			p := mustList(t, c, to(far))[0]
			require.Len(t, p.Notes, 1)
			assert.Contains(t, p.Notes[0], note)
			assert.Nil(t, p.InfiniBand.Forward)
			assert.Equal(t, reported(100*qos.Gbps), p.Bandwidth)
			for _, component := range p.Components {
				assert.NotEqual(t, qos.Switch, component.Kind)
			}
		})
	}
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.down = refuse(samad.AttrPortInfo) })
		p := mustList(t, c, to(far))[0]
		assert.Len(t, p.InfiniBand.Forward, 3)
		assert.Contains(t, p.Notes[0], "not every link's speed is known")
	})
}

func TestDescriptionsAreUntrusted(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() {
			s.edit = func(ports []responder.Port) {
				for i := range ports {
					ports[i].Name = "a\x1b[2J\n\xff\u202eb"
				}
			}
		})
		p := mustList(t, c, to(far))[0]
		assert.Equal(t, "a\ufffd[2J\ufffd\ufffd\ufffdb", p.InfiniBand.Forward[0].Name)
		assert.Len(t, p.Components, 4+3, "switches of one name stay apart")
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
				s.down = func(m *samad.Message) bool {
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
