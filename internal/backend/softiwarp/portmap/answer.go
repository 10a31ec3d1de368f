package portmap

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/time/rate"

	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// maxRate is how many datagrams a socket reads in a second, and at once. The system
// drops the rest, and iwpmd asks again each second.
const maxRate = 10_000

// A socket answers the Requests that reach one local address, which may be a wildcard.
//
// It keeps no state, so it ignores Acks and never repeats an answer. Each Request gets
// one answer that is no longer than itself.
type socket struct {
	addr    netip.Addr
	conn    *net.UDPConn
	limiter *rate.Limiter
	done    chan struct{}
}

// openSocket starts to answer on addr. isListening says which TCP ports to accept.
func openSocket(addr netip.AddrPort, perSecond int, isListening func(netip.AddrPort) bool) (*socket, error) {
	lc := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error { return raw.Control(sharePort) }}
	conn, err := lc.ListenPacket(context.Background(), networkOf(addr.Addr()), addr.String())
	if err != nil {
		return nil, err
	}
	s := &socket{
		addr:    addr.Addr(),
		conn:    conn.(*net.UDPConn),
		limiter: rate.NewLimiter(rate.Limit(perSecond), perSecond),
		done:    make(chan struct{}),
	}
	// Where this fails, as on Windows, the system chooses the source of each answer.
	if s.addr.Is4() {
		_ = ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true)
	} else {
		_ = ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true)
	}
	go s.serve(isListening)
	return s, nil
}

func (s *socket) serve(isListening func(netip.AddrPort) bool) {
	defer close(s.done)
	buf := make([]byte, iwpm.RequestLen+1)
	control := make([]byte, 64)
	for {
		time.Sleep(s.limiter.Reserve().Delay())
		n, controlLen, _, from, err := s.conn.ReadMsgUDPAddrPort(buf, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			continue // it concerns one datagram
		}
		request, err := iwpm.Parse(buf[:n])
		if err != nil || request.Type != iwpm.Request {
			continue
		}
		// After a Reject the dialer's kernel connects to the plain port at once, so that
		// serves the listeners of other processes too.
		answer := request.Answer(iwpm.Reject)
		if isListening(netip.AddrPortFrom(s.addr, request.Listener.Port())) {
			answer.Type = iwpm.Accept
		}
		// If the answer is lost, the dialer asks again.
		_, _, _ = s.conn.WriteMsgUDPAddrPort(answer.Append(buf[:0]), s.answerSource(control[:controlLen]), from)
	}
}

// answerSource returns the control message that sends an answer from the address to which
// its Request came. The system refuses that for a broadcast or multicast address, so one
// Request cannot draw answers from many hosts.
func (s *socket) answerSource(received []byte) []byte {
	if s.addr.Is4() {
		var in ipv4.ControlMessage
		_ = in.Parse(received) // on an error Dst is nil, and so is the result
		return (&ipv4.ControlMessage{Src: in.Dst}).Marshal()
	}
	var in ipv6.ControlMessage
	_ = in.Parse(received) // as above
	out := ipv6.ControlMessage{Src: in.Dst}
	if in.Dst.IsLinkLocalUnicast() {
		out.IfIndex = in.IfIndex
	}
	return out.Marshal()
}

// close returns when the socket's goroutine has ended.
func (s *socket) close() {
	s.conn.Close()
	<-s.done
}
