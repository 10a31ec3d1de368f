//go:build linux

package shm

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// call connects to the offer's socket, and says nothing.
func (m madeOffer) call(t *testing.T) *socket {
	sock, err := dialSocket(m.provider.socketName(m.offer))
	require.NoError(t, err)
	t.Cleanup(sock.close)
	return sock
}

func sendRequest(t *testing.T, sock *socket, token secret, fds ...int) {
	request := message{kind: messageRequest, secret: token}
	require.NoError(t, unix.Sendmsg(sock.fd, request.marshal(), unix.UnixRights(fds...), nil, unix.MSG_NOSIGNAL))
}

func goodMemory(t *testing.T) (fd int) {
	m, fd, err := newSegment()
	require.NoError(t, err)
	m.unmap()
	t.Cleanup(func() { closeFD(fd) })
	return fd
}

// requireDropped checks that the other end of sock closes, and has said nothing.
func requireDropped(t *testing.T, sock *socket) {
	t.Helper()
	b, _, err := sock.receive(bounded(t))
	require.ErrorIs(t, explainBrokenOffer(err), verbs.ErrNoListener)
	require.Empty(t, b)
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	t.Cleanup(cancel)
	return ctx
}

// requireClaimable checks that the token still gets a request through.
func (m madeOffer) requireClaimable(t *testing.T, sock *socket) {
	t.Helper()
	sendRequest(t, sock, m.token, goodMemory(t))
	r, err := m.outcome()
	require.NoError(t, err)
	require.NoError(t, r.Reject([]byte("seen")))
	_, err = readAnswer(bounded(t), sock, m.proof)
	require.Equal(t, &verbs.RejectError{Reason: verbs.RejectApplication, Data: []byte("seen")}, err)
}

func eachPlace(t *testing.T, test func(*testing.T, Provider)) {
	requireNothingLeft(t)
	t.Run("abstract", func(t *testing.T) { test(t, Provider{}) })
	t.Run("directory", func(t *testing.T) { test(t, inDir(t)) })
}

func TestOnlyTheTokenClaimsAnOfferAndOnlyOnce(t *testing.T) {
	eachPlace(t, func(t *testing.T, p Provider) {
		m, other := makeOffer(t, p), makeOffer(t, p)
		guesses := []secret{{}, m.name, m.proof, other.token}
		for i := range m.token {
			guess := m.token
			guess[i] ^= 1
			guesses = append(guesses, guess)
		}
		for _, guess := range guesses {
			sock := m.call(t)
			sendRequest(t, sock, guess, goodMemory(t))
			requireDropped(t, sock)
		}

		early := m.call(t)
		m.requireClaimable(t, m.call(t))
		requireDropped(t, early)
		_, err := p.dialOffer(m.offer)
		require.ErrorIs(t, explainBrokenOffer(err), verbs.ErrNoListener)
	})
}

func TestSilentCallersDoNotHoldUpTheDialer(t *testing.T) {
	eachPlace(t, func(t *testing.T, p Provider) {
		m := makeOffer(t, p)
		for range maxCallers - 1 {
			m.call(t)
		}
		m.requireClaimable(t, m.call(t))
	})
}

// A caller that took the name would be shown the token, and could pass it on.
func TestCallersCannotFreeAnOffersName(t *testing.T) {
	eachPlace(t, func(t *testing.T, p Provider) {
		m := makeOffer(t, p)
		first := m.call(t)
		for range maxCallers - 1 {
			m.call(t)
		}
		for range 2 * maxCallers {
			requireDropped(t, m.call(t))
		}
		_, err := listenSocket(p.socketName(m.offer))
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		m.requireClaimable(t, first)
	})
}

func TestOffersAndTheirCallersHaveALimit(t *testing.T) {
	requireNothingLeft(t)
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 200, Max: limit.Max}))
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) //nolint:errcheck // it was in force

	var p Provider
	m := makeOffer(t, p)
	for range 200/4 - 1 {
		makeOffer(t, p)
	}
	ask := newAsk(t, p)
	_, err := p.Offer(ask)
	require.ErrorIs(t, err, verbs.ErrBusy)
	require.NoError(t, ask.rejection, "the request can still be served over TCP")

	first := m.call(t)
	requireDropped(t, m.call(t))
	m.requireClaimable(t, first)
	makeOffer(t, p)
}

func TestTheLimitOnOffersHoldsWithManyDescriptors(t *testing.T) {
	openOffers.Add(maxOffers)
	defer openOffers.Add(-maxOffers)
	_, err := Provider{}.Offer(newAsk(t, Provider{}))
	require.ErrorIs(t, err, verbs.ErrBusy)
}

func TestAnAbandonedOfferMakesRoom(t *testing.T) {
	requireNothingLeft(t)
	began, m := time.Now(), makeOffer(t, Provider{})
	openOffers.Add(maxOffers - 1)
	defer openOffers.Add(1 - maxOffers)
	require.Eventually(t, func() bool {
		await, err := Provider{}.Offer(newAsk(t, Provider{}))
		if err == nil {
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			_, _ = await(ctx)
		}
		return err == nil
	}, waitLimit, 20*time.Millisecond)
	require.GreaterOrEqual(t, time.Since(began), staleAfter)
	_, err := m.outcome()
	require.ErrorIs(t, err, errStale)
}

func TestAnOfferThatIsNotTakenExpires(t *testing.T) {
	eachPlace(t, func(t *testing.T, p Provider) {
		await, err := p.Offer(newAsk(t, p))
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err = await(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		m := makeOffer(t, p)
		silent := m.call(t)
		m.cancel()
		requireDropped(t, silent)
	})
}

func TestADialerFollowsNoLinkInTheDirectory(t *testing.T) {
	requireNothingLeft(t)
	p, elsewhere := inDir(t), filepath.Join(inDir(t).config.Dir, "socket")
	other, err := listenSocket(elsewhere)
	require.NoError(t, err)
	defer os.Remove(elsewhere)
	defer other.close()
	for _, link := range []func(string, string) error{os.Symlink, os.Link} {
		o := &offer{inDir: true}
		require.NoError(t, link(elsewhere, p.socketName(o)))
		_, err := p.dialOffer(o)
		require.ErrorContains(t, err, "has been replaced")
	}
}
