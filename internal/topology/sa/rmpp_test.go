package sa

import (
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestMultiPacketAnswers(t *testing.T) {
	for _, lmc := range []uint8{0, 1, 2, 4, 6} {
		simulate(t, lmc, func(t *testing.T, s *subnet, c *Client) {
			requireAll(t, s, mustList(t, c, to(far)))
			assert.LessOrEqual(t, s.Requests(samad.AttrPath), 2)
		})
	}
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
				s.toSA = func(m *samad.Message) bool { return !oneIn(16, m) }
				s.fromSA = func(m *samad.Message) bool {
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
			s.fromSA = func(m *samad.Message) bool {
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
				s.set(func() { s.reassemble(tt.finish) })
				requireAll(t, s, mustList(t, c, to(far)))
				assert.Equal(t, tt.queries, s.Requests(samad.AttrPath))
			})
		})
	}
}

func TestEndlessAnswerIsStopped(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		stopped := make(chan bool, 1)
		s.set(func() {
			s.toSA = func(m *samad.Message) bool {
				if m.RMPP.Type == samad.RMPPStop {
					stopped <- true
					return false
				}
				for n := m.RMPP.Segment + 1; n <= max(1, m.RMPP.Extent); n++ {
					s.deliver(samad.Message{
						Method: m.Method.Response(), TID: m.TID, Attribute: m.Attribute, Stride: 64, Data: make([]byte, samad.DataLen),
						RMPP: samad.RMPP{Type: samad.RMPPData, Flags: samad.Active, Segment: n},
					})
				}
				return false
			}
		})
		_, err := c.Paths(t.Context(), base, to(far))
		require.ErrorIs(t, err, errTooLong)
		<-stopped
	})
}
