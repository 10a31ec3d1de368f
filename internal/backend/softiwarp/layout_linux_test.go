package softiwarp

import (
	"bytes"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// ethernetMSS is what a host announces if its MTU is 1500.
const ethernetMSS = 1500 - 40

func announceEthernetMSS(_, _ string, raw syscall.RawConn) error {
	return withFD(raw, func(fd uintptr) error {
		return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, ethernetMSS)
	})
}

// receiveAsIRDMA reads a message, and returns its payload. Like irdma_ieq_get_fpdu_len in
// Linux's driver for Intel's adapters, it refuses an FPDU over the MTU less 40 bytes.
func (p *rawPeer) receiveAsIRDMA() (payload []byte) {
	p.t.Helper()
	for {
		s := p.segment()
		require.LessOrEqual(p.t, len(fpdu(s)), ethernetMSS, "irdma would report a bad CRC")
		isTagged, isLast := s[0]&0x80 != 0, s[0]&0x40 != 0
		if isTagged {
			payload = append(payload, s[14:]...)
		} else {
			payload = append(payload, s[18:]...)
		}
		if isLast {
			return payload
		}
	}
}

// sendToIRDMA checks that a Write, a Send and a Read Response get through to p.
func sendToIRDMA(t *testing.T, p *rawPeer, q verbs.QP) {
	e := conformance.Drive(t, q)
	data := conformance.Pattern(3, 200_001)
	for _, op := range []verbs.Op{verbs.OpWrite, verbs.OpSend} {
		for _, size := range []int{2000, len(data)} {
			e.Post(verbs.SendWR{Op: op, Segments: segs(data[:size]), RemoteKey: 5})
			require.True(t, bytes.Equal(data[:size], p.receiveAsIRDMA()))
		}
	}
	r := e.Register(data, verbs.RemoteRead)
	p.transmit(read(1, r.RemoteKey, r.Addr, uint32(len(data))))
	require.True(t, bytes.Equal(data, p.receiveAsIRDMA()))
}

func TestAdapterTakesEveryFPDU(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		t.Run("Dialing", func(t *testing.T) {
			l, err := (&net.ListenConfig{Control: announceEthernetMSS}).Listen(t.Context(), "tcp", "127.0.0.1:0")
			require.NoError(t, err)
			defer l.Close()
			q := newActive(t, c, addrOf(l.Addr()), conformance.Config())
			done := startConnect(t, q)
			conn, err := l.Accept()
			p := newRawPeer(t, conn, err)
			p.expect(defaultRequest)
			p.transmit(enhancedWith("Rep", peerToPeer|2, writeRTR|2))
			require.NoError(t, (<-done).err)
			sendToIRDMA(t, p, q)
		})
		// Marvell's qed offers all three ready-to-receive messages, as software does.
		t.Run("Accepting", func(t *testing.T) {
			l := listen(t, c, verbs.ListenConfig{})
			conn, err := (&net.Dialer{Control: announceEthernetMSS}).Dial("tcp", l.Addr().String())
			p := newRawPeer(t, conn, err)
			p.transmit(defaultRequest, send(1, nil))
			q, err := acceptOne(t, l, conformance.Config())
			require.NoError(t, err)
			p.expect(enhancedWith("Rep", peerToPeer|sendRTR|2, readRTR|2))
			sendToIRDMA(t, p, q)
		})
	})
}
