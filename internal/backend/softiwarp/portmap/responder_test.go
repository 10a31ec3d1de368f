package portmap

import (
	"errors"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

// A fakeHost reports its changes at once.
type fakeHost struct {
	needed  bool
	err     error
	changed func()
}

func (h *fakeHost) needsIWPMD() (bool, error) { return h.needed, h.err }

func (h *fakeHost) watch(changed func()) (func(), error) {
	h.changed = changed
	return func() {}, nil
}

// newResponder returns a Responder, its address, and a peer that holds its port for now.
func newResponder(t *testing.T) (*Responder, netip.AddrPort, peer) {
	holder := newPeer(t, 0)
	return &Responder{Port: holder.addr().Port(), host: &fakeHost{}}, holder.addr(), holder
}

func (r *Responder) socketCount() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.sockets)
}

func (p peer) ask(mapper netip.AddrPort, port uint16) iwpm.Type {
	p.t.Helper()
	request := requestFor(port, 77)
	p.send(request.Append(nil), mapper)
	answer, from := p.receive()
	require.Equal(p.t, mapper, from)
	require.Equal(p.t, request.Answer(answer.Type), answer)
	return answer.Type
}

func TestListenersShareASocket(t *testing.T) {
	dialer := newPeer(t, 0)
	r, addr, holder := newResponder(t)
	holder.Close()
	withdraw := make([]func(), 1000)
	var wg sync.WaitGroup
	for i := range withdraw {
		wg.Go(func() { withdraw[i] = r.Announce(netip.AddrPortFrom(loopback, uint16(1+i))) })
	}
	wg.Wait()
	require.Equal(t, 1, r.socketCount())
	require.Equal(t, iwpm.Accept, dialer.ask(addr, 1))
	require.Equal(t, iwpm.Reject, dialer.ask(addr, 1001))
	withdraw[0]()
	require.Equal(t, iwpm.Reject, dialer.ask(addr, 1))
	require.Equal(t, iwpm.Accept, dialer.ask(addr, 2))
	for _, f := range withdraw[1:] {
		wg.Go(f)
	}
	wg.Wait()
	newPeer(t, addr.Port()) // the port is free again
}

func TestOnlyRequestsAreAnswered(t *testing.T) {
	dialer := newPeer(t, 0)
	r, addr, holder := newResponder(t)
	holder.Close()
	defer r.Announce(netip.AddrPortFrom(loopback, 1))()
	request := requestFor(1, 5)
	for _, kind := range []iwpm.Type{iwpm.Accept, iwpm.Ack, iwpm.Reject} {
		dialer.send(request.Answer(kind).Append(nil), addr)
	}
	dialer.send(request.Append(nil)[:47], addr)
	dialer.send(append(request.Append(nil), make([]byte, 1000)...), addr)
	require.Equal(t, iwpm.Accept, dialer.ask(addr, 1))
	dialer.requireNothingQueued()
}

func TestAnswersAreLimitedInRate(t *testing.T) {
	dialer := newPeer(t, 0)
	r, addr, holder := newResponder(t)
	holder.Close()
	r.perSecond = 100
	start := time.Now()
	defer r.Announce(netip.AddrPortFrom(loopback, 1))()
	for range 110 {
		dialer.ask(addr, 1)
	}
	require.Greater(t, time.Since(start), 90*time.Millisecond)
}

func TestPortIsLeftToIWPMD(t *testing.T) {
	dialer := newPeer(t, 0)
	r, addr, iwpmd := newResponder(t)
	h := r.host.(*fakeHost)
	set := func(needed bool, err error) {
		r.mu.Lock()
		h.needed, h.err = needed, err
		r.mu.Unlock()
		h.changed()
	}
	defer r.Announce(netip.AddrPortFrom(loopback, 1))()
	dialer.send(requestFor(1, 5).Append(nil), addr)
	iwpmd.receive()

	iwpmd.Close()
	r.mu.Lock()
	r.retry.Reset(0) // so that the test need not wait for it
	r.mu.Unlock()
	require.Eventually(t, func() bool { return r.socketCount() == 1 }, testTimeout, time.Millisecond)
	set(false, errors.New("cannot look"))
	require.Equal(t, iwpm.Accept, dialer.ask(addr, 1))

	set(true, nil)
	newPeer(t, addr.Port()).Close()
	set(false, errors.New("cannot look"))
	require.Zero(t, r.socketCount())
	set(false, nil)
	require.Equal(t, iwpm.Accept, dialer.ask(addr, 1))
}
