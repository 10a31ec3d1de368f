package softib_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// The trial of the MTU must not take a responder's habits for a narrow path.
func TestMTUTrialOnASoundPath(t *testing.T) {
	for name, habit := range map[string]func() func(record) bool{
		// Only the last of the requests that arrive together is acknowledged.
		"CoalescedACKs": func() func(record) bool {
			var newest uint32
			return func(r record) bool {
				if r.from == clientAddr && r.Opcode.Is(ib.IsWrite) {
					newest = r.PSN
				}
				return r.Opcode == ib.Acknowledge && r.PSN != newest
			}
		},
		"DuplicatesIgnored": func() func(record) bool {
			return func(r record) bool { return r.Opcode == ib.WriteOnlyImm }
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := newNetwork(t)
				n.hiddenMTU = true
				n.delay = 100 * time.Microsecond
				n.lose(habit())
				s, _, _ := n.setup()
				start := time.Now()
				client, _ := conformance.Connect(t, s)
				require.Equal(t, mtu, client.QP.Info().Path.MTU.Value)
				if name == "CoalescedACKs" {
					require.Less(t, time.Since(start), 10*n.delay, "the first probe is answered")
				}
			})
		})
	}
}
