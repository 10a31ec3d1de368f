//go:build lab

package softiwarp

import (
	"fmt"
	"io"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestLabFPDUsFollowTheMTU(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	lab.Host.Run(t, "ip link set lo mtu 9000")
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	e := conformance.Drive(t, q)
	for _, mtu := range []int{9000, 1500, 4200} {
		lab.Host.Run(t, "ip link set lo mtu %d", mtu)
		sendSmall(p, e) // TCP notices a new MTU when it sends
		e.Post(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(large), RemoteKey: 5})
		s := p.segment()
		require.Len(t, fpdu(s), mtu-52)
		for s[0] != taggedLast {
			s = p.segment()
		}
	}
}

func sendSmall(p *rawPeer, e *conformance.End) {
	e.Do(verbs.SendWR{Op: verbs.OpWrite, Segments: segs(small), RemoteKey: 5})
	p.segment()
}

// BenchmarkLabAligned measures Writes to a peer that has not said that it takes long
// FPDUs, and that only reads its socket. MaxFPDU gives the rate without alignment.
func BenchmarkLabAligned(b *testing.B) {
	if !lab.Isolate(b) {
		return
	}
	for _, mtu := range []int{1500, 1450, 9000} {
		lab.Host.Run(b, "ip link set lo mtu %d", mtu)
		for _, limit := range []int{0, maxFPDU} {
			b.Run(fmt.Sprintf("MTU=%d/MaxFPDU=%d", mtu, limit), func(b *testing.B) {
				p, q := openRaw(b, listen(b, Config{MaxFPDU: limit}, verbs.ListenConfig{}), true)
				go func() {
					_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{p}, make([]byte, 1<<18))
				}()
				wrs := []verbs.SendWR{{Op: verbs.OpWrite, Flags: verbs.Signaled, Segments: segs(make([]byte, 1<<20))}}
				cs := make([]verbs.Completion, 1)
				b.SetBytes(1 << 20)
				b.ReportAllocs()
				for b.Loop() {
					require.NoError(b, q.PostSend(wrs))
					_, err := q.Wait(cs)
					require.NoError(b, err)
				}
			})
		}
	}
}

func TestLabDialerEvensItsSegments(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	link := lab.NewLink(t, lab.Shape{})
	path, err := New(Config{}).Route(t.Context(), verbs.Query{Remote: netip.AddrPortFrom(link.Far, 1)})
	require.NoError(t, err)
	lab.Host.Run(t, "ip link set %s mtu 1450", path.Interface)
	require.Eventually(t, func() bool {
		mtu, _ := netinfo.LinkMTU(path.Interface)
		return mtu == 1450
	}, testTimeout, ms)
	l := listenOn(t, link.Far)
	client, _ := connectTo(t, Config{}, l.Addr(), l)
	got := client.(activeQP).sock.segmenting()
	require.Equal(t, 1448-52, got.size)
	require.False(t, got.uneven)
}
