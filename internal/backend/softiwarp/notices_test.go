package softiwarp

import (
	"encoding/binary"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/notice"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The kinds of notice, and the value of a hello that wants heartbeats every 2.5 s.
const (
	kindHello, kindProcess, kindSource, kindTarget, kindHeartbeat = 1, 2, 3, 4, 6

	helloOfVersion1, proxiedFlag, longFramesFlag = 1<<32 | 2500, 1 << 24, 2 << 24
)

// defaultHello is the hello of an open connection with the default failure timeout. Where
// TCP's state cannot be read, it wants a heartbeat every second.
func defaultHello() uint64 {
	if !tcpInfoSeen.Load() {
		return 1<<32 | longFramesFlag | 1000
	}
	return helloOfVersion1 | longFramesFlag
}

func noticeFPDU(kind, value uint64) []byte { return write(1, 0xf27d<<48|kind<<40|value, nil) }

// takeNotice returns the value of the next FPDU, which must be a notice of that kind.
func (p *rawPeer) takeNotice(kind uint64) uint64 {
	p.t.Helper()
	frame := p.take(20)
	value := binary.BigEndian.Uint64(frame[8:]) & notice.MaxValue
	require.Equal(p.t, noticeFPDU(kind, value), frame)
	return value
}

func (p *rawPeer) addresses() (local, remote uint64) {
	return uint64(notice.AddressOf(addrOf(p.LocalAddr()))), uint64(notice.AddressOf(addrOf(p.RemoteAddr())))
}

func TestInitiatorIntroducesItself(t *testing.T) {
	for name, c := range map[string]struct {
		reply, rtr []byte
		want       time.Duration
	}{
		"ThisRelease":  {enhancedWith("Rep", peerToPeer|sendRTR, readRTR), send(1, nil), conformance.Config().Timeout()},
		"FirstRelease": {enhancedWith("Rep", peerToPeer|sendRTR, 0), send(1, nil), 0},
		"SIW":          {enhancedWith("Rep", peerToPeer, writeRTR), write(1, 0, nil), 0},
	} {
		t.Run(name, func(t *testing.T) {
			p, q, done := dialRawResponder(t, Config{})
			p.expect(defaultRequest)
			p.transmit(c.reply)
			require.NoError(t, (<-done).err)
			require.Equal(t, c.want, q.Info().DetectionTime)
			p.expect(c.rtr)
			local, remote := p.addresses()
			require.Equal(t, remote, p.takeNotice(kindSource))
			require.Equal(t, local, p.takeNotice(kindTarget))
			require.NotZero(t, p.takeNotice(kindProcess))
			require.Equal(t, defaultHello(), p.takeNotice(kindHello))
		})
	}
}

func TestResponderAnswersAHello(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for name, c := range map[string]struct{ sourceError, hello, flags uint64 }{
		"Direct":       {0, helloOfVersion1, 0},
		"Proxied":      {1, helloOfVersion1, proxiedFlag},
		"LaterVersion": {0, 9<<32 | 0xfe<<24, 0},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			local, remote := p.addresses()
			p.transmit(defaultRequest, send(1, nil), noticeFPDU(kindSource, local^c.sourceError),
				noticeFPDU(kindTarget, remote), noticeFPDU(200, 1), noticeFPDU(kindHello, c.hello))
			q, err := acceptOne(t, l, verbs.QPConfig{})
			require.NoError(t, err)
			require.Equal(t, qos.DefaultFailureTimeout, q.Info().DetectionTime)
			p.expect(enhancedWith("Rep", peerToPeer|sendRTR|2, readRTR|2))
			p.takeNotice(kindProcess)
			require.Equal(t, defaultHello()|c.flags, p.takeNotice(kindHello))
		})
	}
}

func TestResponderPromisesNothingWithoutAHello(t *testing.T) {
	_, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	require.Zero(t, q.Info().DetectionTime)
}

func TestProxyOrNAT(t *testing.T) {
	source, target := netip.MustParseAddrPort("192.0.2.1:1000"), netip.MustParseAddrPort("192.0.2.2:7471")
	syn := tcpClock{value: 1<<32 - 5, known: true}
	soon, other := tcpClock{value: 300, known: true}, tcpClock{value: 1 << 20, known: true}
	for name, c := range map[string]struct {
		source, target string
		clock          tcpClock
		want           bool
	}{
		"Direct":          {"192.0.2.1:1000", "192.0.2.2:7471", tcpClock{}, false},
		"NAT":             {"10.0.0.1:1000", "192.0.2.2:7471", soon, false},
		"Proxy":           {"10.0.0.1:1000", "192.0.2.1:80", other, true},
		"NoClock":         {"10.0.0.1:1000", "192.0.2.2:7471", tcpClock{}, true},
		"ProxyOnOwnHost":  {"192.0.2.1:1001", "192.0.2.2:7471", soon, true},
		"ClockFromBefore": {"10.0.0.1:1000", "192.0.2.2:7471", tcpClock{value: syn.value - 2, known: true}, true},
	} {
		p := peerState{
			source: notice.AddressOf(netip.MustParseAddrPort(c.source)),
			target: notice.AddressOf(netip.MustParseAddrPort(c.target)),
			clock:  c.clock,
		}
		require.Equal(t, c.want, p.isProxied(source, target, syn), name)
	}
}

// The model's TCP acknowledges everything, as a proxy does.
func TestHeartbeats(t *testing.T) {
	for _, useTCPInfo := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			q, s := openModel(t, verbs.Options{}, negotiated{initiator: true}, func(q *qp) { q.watchdog.useTCPInfo = useTCPInfo })
			require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Segments: segs(large)}}))
			posted := len(s.outputFrom(0))
			s.feed(noticeFPDU(kindHello, 1<<32|proxiedFlag|4000))
			for i := range uint64(20) {
				s.feed(noticeFPDU(kindHeartbeat, 1000*i))
				_, err := runFor(q, 2500*ms, 0)
				require.NoError(t, err)
				d := q.Delivery()
				require.Equal(t, 1000*i, d.Acked)
				require.True(t, d.Pending)
			}
			require.Equal(t, []time.Duration{0, 4 * time.Second, 8 * time.Second}, s.writeTimes(start)[:3])
			require.Equal(t, noticeFPDU(kindHeartbeat, 3*20)[:16], s.outputFrom(posted)[:16], "all but the CRC")

			took, err := runFor(q, time.Minute, 0)
			require.ErrorIs(t, err, verbs.ErrPeerLost)
			require.InDelta(t, 9, (took + 2500*ms).Seconds(), 1)
		})
	}
}
