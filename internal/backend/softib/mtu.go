package softib

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

const (
	// safeMTU fits any Ethernet. A larger one is tried, up to mtuTrials times,
	// before a connection relies on it.
	safeMTU   = 1024
	mtuTrials = 4
)

// tryMTU checks that full-sized packets arrive. Nothing else would show it:
// Linux accepts any MTU, and a switch drops long frames in silence.
func (h handshake) tryMTU(accepting bool) error {
	q, p := h.q, h.q.port
	known := &p.cfg.Ports.widths
	if !p.info.HiddenMTU || q.mtu <= safeMTU || known.get(p.addr, q.route.Addr).mtu >= q.mtu {
		return nil
	}
	if crossed, err := h.try(q.mtu); crossed || err != nil {
		if q.rc.LargestPayload() == q.mtu {
			known.set(p.addr, q.route.Addr, q.mtu, false)
		}
		return err
	}
	// A limit shuts out a dialer that cannot lower its MTU, as Linux cannot. So
	// first make sure that it answers such trials at all.
	if accepting {
		if crossed, err := h.try(ib.MinMTU); !crossed || err != nil || q.rc.Err() != nil {
			return err
		}
	}
	known.set(p.addr, q.route.Addr, safeMTU, true)
	return verbs.Transient(fmt.Errorf("%w: small packets reach %v but those of the MTU, %d bytes, do not; "+
		"later connections are limited to %d", verbs.ErrUnreachable, q.route.Addr, q.mtu, safeMTU))
}

// try reports whether packets of a size cross, or no longer need to: a peer that
// has been quick to close is not the handshake's failure.
func (h handshake) try(size int) (crossed bool, err error) {
	rc := &h.q.rc
	for i := 0; i < mtuTrials && err == nil && !crossed; i++ {
		rc.ProbeMTU(h.q.port.now, size)
		err = h.until(func() bool { return !rc.Busy() })
		crossed = rc.LargestPayload() >= size || errors.Is(rc.Err(), verbs.ErrDisconnected)
		if !crossed && err == nil {
			err = rc.Err()
		}
	}
	return crossed, err
}

// widths remembers, for a while, the MTU that has been found to reach a peer.
// Its lock comes last.
type widths struct {
	mu    sync.Mutex
	known map[[2]netip.Addr]width
}

type width struct {
	mtu int
	// limit means that more is known to fail. Otherwise mtu is known to work.
	limit   bool
	expires time.Time
}

const (
	widthLife = 10 * time.Minute
	maxWidths = 4096
)

func (w *widths) get(local, remote netip.Addr) width {
	w.mu.Lock()
	defer w.mu.Unlock()
	if known := w.known[[2]netip.Addr{local, remote}]; time.Now().Before(known.expires) {
		return known
	}
	return width{}
}

func (w *widths) set(local, remote netip.Addr, mtu int, limit bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.known == nil || len(w.known) >= maxWidths {
		w.known = make(map[[2]netip.Addr]width)
	}
	w.known[[2]netip.Addr{local, remote}] = width{mtu, limit, time.Now().Add(widthLife)}
}
