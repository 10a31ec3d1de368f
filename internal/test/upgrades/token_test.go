package upgrades

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// open makes one handshake by hand, and leaves the stream uncommitted.
func open(t *testing.T, p provider.Provider, remote netip.AddrPort, e stream.Extension) (*stream.Conn, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	path, err := p.(verbs.Provider).Route(ctx, verbs.Query{Remote: remote})
	require.NoError(t, err)
	s, err := stream.Dial(ctx, p.(verbs.Provider), path, stream.Config{Racing: true, Extension: e})
	if err == nil {
		t.Cleanup(s.Abort)
	}
	return s, err
}

// ask opens a first connection, and returns it with its offer.
func ask(t *testing.T, p provider.Provider, remote netip.AddrPort) (*stream.Conn, upgrade.Offer) {
	t.Helper()
	first, err := open(t, p, remote, upgrade.Request{Adapters: true}.Extension())
	require.NoError(t, err)
	offer, err := upgrade.ParseOffer(first.Peer().Extension)
	require.NoError(t, err)
	return first, offer
}

func (r *rig) claim(t *testing.T, offer upgrade.Offer) (*stream.Conn, error) {
	t.Helper()
	return open(t, r.client.Providers()[0], netip.AddrPortFrom(offer.Addresses[0].Addr, offer.Port), offer.Token.Claim())
}

func (r *rig) requireRefused(t *testing.T, offer upgrade.Offer) {
	t.Helper()
	_, err := r.claim(t, offer)
	require.Equal(t, stream.ErrToken, stream.Refused(err))
}

func TestAGuessedOrReplayedTokenDisturbsNothing(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		_, offer := ask(t, r.clientTCP, r.frontOf(l))
		for i := range offer.Token {
			guess := offer
			guess.Token[i] ^= 1
			r.requireRefused(t, guess)
		}
		requireNoneWaiting(t, l, time.Second)

		second, err := r.claim(t, offer)
		require.NoError(t, err)
		require.NoError(t, second.Commit())
		server := conntest.Accept(t, l)
		r.requireRefused(t, offer)
		requireNoneWaiting(t, l, 2*time.Minute)

		_, err = second.Write([]byte("still here"))
		require.NoError(t, err)
		require.NoError(t, second.CloseWrite())
		conntest.RequireStream(t, server, []byte("still here"))
	})
}

func TestOnlyOneConnectionOfAnOfferIsAccepted(t *testing.T) {
	for firstToCommit := range 3 {
		withRig(t, 1, near, func(t *testing.T, r *rig) {
			l := r.Listener(t)
			first, offer := ask(t, r.clientTCP, r.frontOf(l))
			all := []*stream.Conn{first}
			for range 2 {
				s, err := r.claim(t, offer)
				require.NoError(t, err)
				all = append(all, s)
			}
			for i := range all {
				require.NoError(t, all[(firstToCommit+i)%len(all)].Commit())
				time.Sleep(10 * near)
			}
			require.Equal(t, firstToCommit > 0, conntest.Accept(t, l).Info().Upgraded)
			requireNoneWaiting(t, l, 2*time.Minute)
			require.Equal(t, 1, queuePairs(r.serverPort, r.server.Port(0)))
		})
	}
}

func TestAnOfferThatIsLeftOpenEnds(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		failures := make(chan error, 2)
		r.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failures <- a.Err }}
		l := r.Listener(t)
		_, offer := ask(t, r.clientTCP, r.frontOf(l))
		began := time.Now()
		require.ErrorContains(t, <-failures, "neither took the offer")
		require.InDelta(t, offer.Hold, time.Since(began), float64(10*near))
		r.requireRefused(t, offer)
		require.Zero(t, queuePairs(r.serverPort))
	})
}

func TestAFirstConnectionThatIsRuledOutCannotBeKept(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		r.Listen.Backend = provider.Simulated
		l := r.Listener(t)
		first, offer := ask(t, r.clientTCP, r.frontOf(l))
		require.True(t, offer.MustMove)
		require.NoError(t, first.Commit())
		requireNoneWaiting(t, l, 2*time.Minute)
		require.Zero(t, queuePairs(r.serverPort))
	})
}

// A pod that has been replaced may leave its adapter's address to another process.
func TestAnotherListenerAtTheOfferedAddressGetsNoStream(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		r.Address = ":7471"
		l := r.Listener(t)
		other := conntest.Setup{Network: "rdma", Address: r.Address}
		stranger := r.rails.Host("stranger")
		port := stranger.AddDevice().AddPort(r.rails.Switch("rail1"))
		other.Listen = conn.ListenConfig{Providers: stranger.Providers()}
		wrong := other.Listener(t)

		_, offer := ask(t, r.clientTCP, r.frontOf(l))
		offer.Addresses[0].Addr = port.Addr()
		r.requireRefused(t, offer)
		requireNoneWaiting(t, wrong, time.Second)
	})
}

func TestClosingTheListenerEndsItsOffers(t *testing.T) {
	withRig(t, 1, near, func(t *testing.T, r *rig) {
		l := r.Listener(t)
		first, _ := ask(t, r.clientTCP, r.frontOf(l))
		began := time.Now()
		require.NoError(t, l.Close())
		_, err := first.Read(make([]byte, 1))
		require.Error(t, err)
		require.Less(t, time.Since(began), time.Second)
	})
}
