package softiwarp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file has what a dial needs if its server may speak no RDMA.

var _ verbs.TCPProvider = Provider{}

// portCheck is the Request that CheckPort sends. It asks for markers, so this package and
// siw reject it without involving an application.
//
// Its private data ends the line that the header begins, and makes it longer than HTTP/2's
// preface. siw resets a connection that has more than 256 bytes of it.
var portCheck = mpa.Handshake{Markers: true, CRC: true, Revision: 1, PrivateData: []byte("check \r\n")}

// isPortCheck reports whether req is from CheckPort.
func isPortCheck(req mpa.Handshake) bool {
	return req.Markers && bytes.Equal(req.PrivateData, portCheck.PrivateData)
}

// endLine makes req end a line of text, so that a server which reads lines answers it at
// once. It adds nothing if a byte of req ends one by chance, since what follows that byte
// would become a second line, and might be taken for a command.
func endLine(req *mpa.Handshake) {
	ended := *req
	ended.PrivateData = append(slices.Clip(req.PrivateData), "\r\n"...)
	if len(ended.PrivateData) <= maxPrivateData && bytes.Count(ended.Append(nil), []byte("\n")) == 1 {
		*req = ended
	}
}

// DialPlain implements verbs.TCPProvider.
func (Provider) DialPlain(ctx context.Context, q verbs.Query, o verbs.Options) (net.Conn, error) {
	c, err := dialPlain(ctx, q, o)
	if err != nil {
		return nil, err
	}
	return c, nil
}

func dialPlain(ctx context.Context, q verbs.Query, o verbs.Options) (*net.TCPConn, error) {
	d := net.Dialer{KeepAlive: -1}
	d.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		err := withFD(raw, func(fd uintptr) error {
			if q.Local.IsValid() {
				deferPortChoice(fd)
			}
			return applyClass(fd, q.Remote.Addr().Is6(), o.Class)
		})
		if err != nil {
			return err
		}
		return o.Control.Apply(ctx, network, address, raw)
	}
	if q.Local.IsValid() {
		d.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(netinfo.NumberZone(q.Local), 0))
	}
	remote := netip.AddrPortFrom(netinfo.NumberZone(q.Remote.Addr()), q.Remote.Port())
	c, err := d.DialContext(ctx, "tcp", remote.String()) // DialTCP would bind even without a local address
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded) {
		if deadline, ok := ctx.Deadline(); ok && !deadline.After(time.Now()) {
			<-ctx.Done() // net.Dialer's own timer may fire just before the context's
		}
	}
	if err != nil && ctx.Err() != nil {
		return nil, ctx.Err()
	}
	tcp, _ := c.(*net.TCPConn)
	return tcp, dialError(provider.Path{Local: q.Local, Remote: q.Remote}, err)
}

// CheckPort implements verbs.TCPProvider.
func (Provider) CheckPort(ctx context.Context, q verbs.Query, o verbs.Options) error {
	c, err := dialPlain(ctx, q, o)
	if err != nil {
		return err
	}
	defer c.Close()
	// The socket is empty, so the write does not block.
	if _, err := c.Write(portCheck.Append(nil)); err != nil {
		return replyError(err)
	}
	began, distance := time.Now(), 2*roundTripOf(c)
	// A server that waits for the rest of a message gives up when the stream ends. That
	// comes late, because siw stops listening if a connection ends before it has accepted it.
	halfClose := time.AfterFunc(o.Timeout()/20+distance, func() {
		_ = c.CloseWrite() // if this fails, so does the read
	})
	defer halfClose.Stop()

	var received bytes.Buffer
	_, err = readHandshake(io.TeeReader(checkReader{c, began.Add(o.Timeout()/5 + 2*distance)}, &received), true)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, mpa.ErrMalformed):
		if isOtherProtocol(received.Bytes()) {
			return otherProtocolError(received.Bytes())
		}
		return notAReply(received.Bytes(), err)
	case errors.Is(err, os.ErrDeadlineExceeded) && received.Len() == 0:
		return fmt.Errorf("%w an MPA Request, or the end of its stream, within %v",
			verbs.ErrSilent, time.Since(began).Round(time.Millisecond))
	}
	return replyError(err)
}

// A checkReader reads until a deadline, and then once more. This process may not have been
// running, and a read whose deadline has passed does not look at what has arrived.
type checkReader struct {
	net.Conn
	deadline time.Time
}

func (r checkReader) Read(b []byte) (int, error) {
	const lastWait = 10 * time.Millisecond
	_ = r.SetReadDeadline(r.deadline) // if this fails, so does the read
	n, err := r.Conn.Read(b)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return n, err
	}
	_ = r.SetReadDeadline(time.Now().Add(lastWait))
	return r.Conn.Read(b)
}

// isOtherProtocol reports whether received differs from the key that begins a Reply.
func isOtherProtocol(received []byte) bool {
	_, err := mpa.HandshakeLen(received[:min(len(received), mpa.HeaderLen-1)], true)
	return err != nil
}

// otherProtocolError describes an answer for which isOtherProtocol is true.
func otherProtocolError(received []byte) error {
	return verbs.OtherProtocol(fmt.Errorf("%w: it answered %q, which is no MPA Reply", verbs.ErrProtocol, received))
}

// markOtherProtocol makes fault match verbs.ErrOtherProtocol if received shows that.
func markOtherProtocol(fault error, received []byte) error {
	if isOtherProtocol(received) {
		return verbs.OtherProtocol(fault)
	}
	return fault
}

// roundTripOf returns TCP's measure of c's round trip, or zero if that is unknown.
func roundTripOf(c net.Conn) time.Duration {
	info, _ := tcpState{newTCPConn(c).raw()}.tcpInfo() // on an error, its figures are zero
	return info.roundTrip
}
