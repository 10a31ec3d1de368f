package portmap

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/iwpm"
)

var query = Query{Local: loopback, Listener: netip.AddrPortFrom(loopback, 7471)}

type result struct {
	Mapping
	err error
}

func startLookUp(ctx context.Context, c *Client) <-chan result {
	done := make(chan result, 1)
	go func() {
		m, err := c.LookUp(ctx, query)
		done <- result{m, err}
	}()
	return done
}

func acceptWith(request iwpm.Message, listener string) iwpm.Message {
	accept := request.Answer(iwpm.Accept)
	accept.Listener = netip.MustParseAddrPort(listener)
	return accept
}

func TestLookUp(t *testing.T) {
	mapper, other := newPeer(t, 0), newPeer(t, 0)
	done := startLookUp(t.Context(), &Client{Port: mapper.addr().Port(), MinWait: testTimeout})
	request, from := mapper.receive()
	require.Equal(t, iwpm.Message{Handle: request.Handle, Listener: query.Listener, Dialer: from, MappedDialer: from}, request)

	stray := acceptWith(request, "127.0.0.1:1")
	stray.Handle++
	for _, b := range [][]byte{{1}, stray.Append(nil), request.Append(nil)} {
		mapper.send(b, from)
	}
	accept := acceptWith(request, "127.0.0.1:40000")
	other.send(accept.Append(nil), from) // iwpmd may answer from another address
	require.Equal(t, result{Mapping: Mapping{Port: 40000, SourcePort: from.Port()}}, <-done)
	ack, _ := mapper.receive()
	require.Equal(t, accept.Answer(iwpm.Ack), ack)
}

func TestAnswersThatMapNothing(t *testing.T) {
	mapper := newPeer(t, 0)
	c := &Client{Port: mapper.addr().Port(), MinWait: testTimeout}
	for _, listener := range []string{"", "127.0.0.1:7471", "127.0.0.1:0"} {
		done := startLookUp(t.Context(), c)
		request, from := mapper.receive()
		if listener == "" {
			mapper.send(request.Answer(iwpm.Reject).Append(nil), from)
		} else {
			mapper.send(acceptWith(request, listener).Append(nil), from)
			mapper.receive() // the Ack
		}
		require.ErrorIs(t, (<-done).err, ErrNotMapped)
	}
}

func TestSilentHostIsAskedTwiceAndRemembered(t *testing.T) {
	mapper := newPeer(t, 0)
	c := &Client{Port: mapper.addr().Port()}
	start := time.Now()
	require.ErrorIs(t, (<-startLookUp(t.Context(), c)).err, ErrNotMapped)
	require.Less(t, time.Since(start), 5*time.Second, "it takes 100 ms, and Linux would take 10 s")
	first, _ := mapper.receive()
	second, _ := mapper.receive()
	require.Equal(t, first, second)
	mapper.requireNothingQueued()

	_, remembered := c.absent.Get(loopback, testTimeout)
	require.True(t, remembered)
}

func TestHostThatMapsPortsIsWaitedFor(t *testing.T) {
	mapper := newPeer(t, 0)
	c := &Client{Port: mapper.addr().Port()}
	c.known.Put(loopback, struct{}{})
	done := startLookUp(t.Context(), c)
	for range tries {
		mapper.receive()
	}
	request, from := mapper.receive()
	mapper.send(acceptWith(request, "127.0.0.1:40000").Append(nil), from)
	require.EqualValues(t, 40000, (<-done).Port)
}

func TestCancelEndsALookUp(t *testing.T) {
	mapper := newPeer(t, 0)
	c := &Client{Port: mapper.addr().Port(), MinWait: time.Hour}
	ctx, cancel := context.WithCancel(t.Context())
	done := startLookUp(ctx, c)
	mapper.receive()
	cancel()
	require.ErrorIs(t, (<-done).err, context.Canceled)
	_, remembered := c.absent.Get(loopback, testTimeout)
	require.False(t, remembered)
}
