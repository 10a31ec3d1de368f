package sa

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestPathToItselfCrossesNoSwitch(t *testing.T) {
	simulate(t, 0, func(t *testing.T, _ *subnet, c *Client) {
		p := mustList(t, c, to(0))[0]
		assert.Equal(t, []provider.Hop{}, p.InfiniBand.Forward)
		assert.Empty(t, p.Notes)
	})
}

// hideSwitchLinks makes the SA find no link by the LID of a switch, as OpenSM may.
func hideSwitchLinks(m *samad.Message) bool {
	link, _ := samad.Decode[samad.LinkRecord](m.Data)
	if m.Attribute == samad.AttrLink && m.Mask&samad.LinkFromLID != 0 && link.FromLID < firstHostLID {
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
		"a correct SA":      {func(*subnet) {}, 64, 33, 10 << 10},
		"OpenSM's link bug": {func(s *subnet) { s.toSA = hideSwitchLinks }, 64, 40, 40 << 10},
		"and cut tables":    {func(s *subnet) { s.toSA = hideSwitchLinks; s.reassemble(likeIbsim) }, 8, 60, 20 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSubnet(tt.leaves, hostsPerLeaf, 1)
				c := s.connect(t)
				s.set(func() { tt.prepare(s) })
				q := Query{Source: hostGID(tt.leaves / 2 * hostsPerLeaf), Destination: hostGID(tt.leaves*hostsPerLeaf - 1)}
				requireAll(t, s, mustList(t, c, q))
				t.Log(s.requests(), "requests,", s.bytesFromSA, "bytes")
				assert.LessOrEqual(t, s.requests(), tt.requests)
				assert.LessOrEqual(t, s.bytesFromSA, tt.bytes)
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
	for note, fromSA := range map[string]func(*samad.Message) bool{
		"NodeRecord query: request denied":  refuse(samad.AttrNode),
		"LinkRecord query: request denied":  refuse(samad.AttrLink),
		"TableRecord query: request denied": refuse(samad.AttrLFT),
		"is a loop":                         forward(1),
		"has no route":                      forward(samad.NoPort),
		"no link was found at port 9":       forward(9),
	} {
		simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
			s.set(func() { s.fromSA = fromSA })
			p := mustList(t, c, to(far))[0]
			require.Len(t, p.Notes, 1)
			assert.Contains(t, p.Notes[0], note)
			assert.Nil(t, p.InfiniBand.Forward)
			assert.True(t, p.MiddleUnseen)
			assert.Equal(t, reported(100*qos.Gbps), p.Bandwidth)
			for _, component := range p.Components {
				assert.NotEqual(t, qos.Fabric, component.Side)
			}
		})
	}
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.fromSA = refuse(samad.AttrPortInfo) })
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
		assert.Len(t, p.Components, 4+3+4, "switches of one name stay apart, and so do their cables")
	})
}
