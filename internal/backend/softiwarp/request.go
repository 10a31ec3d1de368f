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
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

// maxQuoted is the most bytes of another protocol's greeting that are reported.
const maxQuoted = 64

// serve queues h as a request, passes it on as plain, or closes it.
func (l *listener) serve(h *halfOpen) {
	remote, err := l.identify(h)
	var whyPlain error
	if err == nil {
		whyPlain, err = l.awaitKey(h)
	}
	if whyPlain != nil {
		l.passOn(h, whyPlain)
	}
	close(h.classified)
	if whyPlain != nil {
		return
	}
	if err == nil {
		err = l.readRequest(h, remote)
	}
	if err == nil {
		return
	}
	// A peer that connects and leaves without a word is only checking the port.
	checkedPort := len(h.received) == 0 && (errors.Is(err, io.EOF) || isReset(err))
	if l.ctx.Err() == nil && !checkedPort {
		l.reportDropped(remote, h.explainBadRequest(err))
	}
	h.close()
}

// identify returns the peer's address, and sets the options that a connection from an
// adopted listener has not inherited.
func (l *listener) identify(h *halfOpen) (netip.AddrPort, error) {
	if l.config.TCP.Adopted == nil {
		return addrOf(h.conn.RemoteAddr()), nil
	}
	// A wrapper may read its header now. It must not meet the short deadline of the
	// wait for the key, since it would fail for good, or take the header for data.
	timer := time.AfterFunc(l.config.Timeout(), h.evict)
	remote := addrOf(h.conn.RemoteAddr())
	timer.Stop()
	if h.conn.socket == nil {
		return remote, nil
	}
	return remote, withFD(h.conn.raw(), func(fd uintptr) error {
		if err := applyClass(fd, h.conn.isIPv6(), l.config.Class); err != nil {
			return err
		}
		return l.provider.config.applyToSocket(fd)
	})
}

// readRequest reads h's Request, or the rest of it, and queues it.
func (l *listener) readRequest(h *halfOpen, remote netip.AddrPort) error {
	timeout := l.config.Timeout()
	ctx, cancel := liveness.WithHandshakeDeadline(context.Background(), remote.Addr(), h.accepted, timeout)
	defer cancel()
	h.enter(awaitingRequest, time.Time{})
	stop := context.AfterFunc(ctx, h.evict)
	defer stop()
	handshake, err := readHandshake(io.MultiReader(bytes.NewReader(h.received), h), false)
	if err != nil {
		return err
	}
	r := &request{
		provider:      l.provider,
		conn:          h.conn,
		accepted:      h.accepted,
		handshake:     handshake,
		listenerClass: l.config.Class,
	}
	if !isSupported(handshake) {
		h.enter(awaitingClose, time.Time{})
		_ = sendAndClose(h.conn, r.encodeReject(nil), timeout-time.Since(h.accepted)) // the request is dropped either way
		if isPortCheck(handshake) {
			return nil
		}
		return errUnsupportedMPA
	}
	if !h.finish() {
		return net.ErrClosed
	}
	l.queue(r)
	return nil
}

var errUnsupportedMPA = fmt.Errorf("%w: the peer asks for MPA markers, or a revision other than 1 or 2",
	verbs.ErrProtocol)

// isSupported reports whether this package speaks the kind of MPA that req asks for.
func isSupported(req mpa.Handshake) bool {
	return !req.Markers && req.Revision >= 1 && req.Revision <= 2
}

// explainBadRequest describes err, which ended the wait for a Request.
func (h *halfOpen) explainBadRequest(err error) error {
	hint := "; it may be a plain TCP client (see PlainTCP)"
	if len(h.received) >= mpa.KeyLen && mpa.MayBeRequest(h.received) {
		hint = ""
	}
	switch {
	case errors.Is(err, mpa.ErrMalformed):
		return fmt.Errorf("%w: the peer sent %q, which is no valid MPA Request%s", verbs.ErrProtocol, h.firstLine(), hint)
	case errors.Is(err, errUnsupportedMPA):
		return err
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, net.ErrClosed):
		return fmt.Errorf("%w: it sent no MPA Request within %v%s",
			verbs.ErrPeerLost, time.Since(h.opened).Round(time.Millisecond), hint)
	case h.conn.isWrapped() && !errors.Is(err, io.EOF) && !isReset(err):
		return fmt.Errorf("the adopted listener's connection failed: %w", stripOp(err))
	}
	return socketError(err)
}

// firstLine returns the start of what the peer sent. It leaves out later lines, since
// those may hold credentials.
func (h *halfOpen) firstLine() []byte {
	if len(h.received) < maxQuoted && !bytes.Contains(h.received, []byte("\n")) {
		// The rest of a first message has normally arrived. Errors only shorten the text.
		h.enter(awaitingRequest, time.Now().Add(20*time.Millisecond))
		_, _ = h.Read(make([]byte, maxQuoted-len(h.received)))
	}
	line, _, _ := bytes.Cut(h.received[:min(len(h.received), maxQuoted)], []byte("\n"))
	return bytes.TrimSuffix(line, []byte("\r"))
}
