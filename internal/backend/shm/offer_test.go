//go:build linux

package shm

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var (
	dialerAddr   = netip.MustParseAddrPort("127.0.0.1:40000")
	listenerAddr = netip.MustParseAddrPort("127.0.0.1:7471")
	otherHost    = netip.MustParseAddrPort("[2001:db8::1]:40000")
)

// An askingRequest stands for a request over TCP. No packet is sent.
type askingRequest struct {
	verbs.Request
	text      string
	from      netip.AddrPort
	relayed   bool
	rejection error
}

func (r *askingRequest) Addrs() (local, remote netip.AddrPort) { return listenerAddr, r.from }
func (r *askingRequest) Params() verbs.Params                  { return verbs.Params{PrivateData: []byte(r.text)} }
func (r *askingRequest) Relayed() bool                         { return r.relayed }

func (r *askingRequest) Reject(data []byte) error {
	r.rejection = &verbs.RejectError{Reason: verbs.RejectApplication, Data: data}
	return nil
}

func newAsk(tb testing.TB, p Provider) *askingRequest {
	text, err := p.Ask(listenerAddr)
	require.NoError(tb, err)
	return &askingRequest{text: text, from: dialerAddr}
}

// withdraw closes an offer, if one was made.
func withdraw(await verbs.AwaitClaim) {
	if await != nil {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		_, _ = await(ctx)
	}
}

// A madeOffer is an offer whose claim is being awaited.
type madeOffer struct {
	*offer
	provider Provider
	cancel   func()
	outcome  func() (verbs.Request, error)
}

func makeOffer(t *testing.T, p Provider) madeOffer {
	ask := newAsk(t, p)
	await, err := p.Offer(ask)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
	m := madeOffer{provider: p, cancel: cancel}
	m.outcome = sync.OnceValues(func() (verbs.Request, error) { return await(ctx) })
	go m.outcome() //nolint:errcheck // later calls get the same result
	t.Cleanup(func() {
		cancel()
		if r, err := m.outcome(); err == nil {
			require.NoError(t, r.Reject(nil))
		}
	})
	m.offer, err = p.offerIn(ask.rejection, dialerAddr, listenerAddr)
	require.NoError(t, err)
	return m
}

// inDir returns a provider with a directory, which must be empty when t ends.
func inDir(tb testing.TB) Provider {
	dir, err := os.MkdirTemp("", "shm") // a test's own directory can be too long
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, os.Remove(dir)) })
	return New(Config{Dir: dir})
}

func TestOnlyADirectRequestGetsAnOffer(t *testing.T) {
	for name, change := range map[string]func(*askingRequest){
		"from another host": func(r *askingRequest) { r.from = otherHost },
		"through a proxy":   func(r *askingRequest) { r.relayed = true },
		"to another port":   func(r *askingRequest) { r.text = askTag + "1 127.0.0.1:80 -;" },
		"with another directory": func(r *askingRequest) {
			r.from, r.text = otherHost, newAsk(t, inDir(t)).text
		},
	} {
		for _, p := range []Provider{{}, inDir(t)} {
			ask := newAsk(t, Provider{})
			change(ask)
			await, err := p.Offer(ask)
			withdraw(await)
			require.Equal(t, errNotDirect, err, name)
			require.NoError(t, ask.rejection, name)
		}
	}
}

func TestADialerTakesOnlyAnOfferToItsOwnAddresses(t *testing.T) {
	for _, o := range []offer{
		{dialer: listenerAddr, listener: listenerAddr},
		{dialer: dialerAddr, listener: dialerAddr},
		{dialer: dialerAddr, listener: listenerAddr, inDir: true},
	} {
		_, err := Provider{}.Claim(&verbs.RejectError{Data: o.marshal()}, dialerAddr, listenerAddr)
		require.Error(t, err, "%+v", o)
	}
}

func TestUnsafeDirectoriesAreRefused(t *testing.T) {
	p := inDir(t)
	require.NoError(t, os.Chmod(p.config.Dir, 0o777))
	for dir, want := range map[string]string{
		p.config.Dir: "any user can replace", "run": "absolute path", os.DevNull: "not a directory",
		filepath.Join(p.config.Dir, "x"): "no such file",
	} {
		_, err := New(Config{Dir: dir}).Ask(listenerAddr)
		require.ErrorContains(t, err, want)
		_, err = New(Config{Dir: dir}).Offer(newAsk(t, inDir(t)))
		require.ErrorContains(t, err, want)

		await, err := New(Config{Dir: dir}).Offer(newAsk(t, Provider{}))
		require.NoError(t, err, "a dialer in the same namespace needs no directory")
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, _ = await(ctx)
	}
	require.NoError(t, os.Chmod(p.config.Dir, 0o777|os.ModeSticky))
	makeOffer(t, p)
}

func FuzzAsk(f *testing.F) {
	p := inDir(f)
	id, err := p.dirID()
	require.NoError(f, err)
	for _, text := range []string{newAsk(f, Provider{}).text, "\x00" + newAsk(f, p).text + "x", askTag + "9 a b c;", askTag} {
		f.Add(text, true)
		f.Add(text, false)
	}
	f.Fuzz(func(t *testing.T, text string, fromThisHost bool) {
		ask := &askingRequest{text: text, from: otherHost}
		if fromThisHost {
			ask.from = dialerAddr
		}
		await, _ := p.Offer(ask)
		withdraw(await)
		require.Equal(t, await != nil, ask.rejection != nil)
		if await == nil {
			return
		}
		o, err := p.offerIn(ask.rejection, ask.from, listenerAddr)
		require.NoError(t, err)
		if o.inDir {
			require.Contains(t, text, id)
		} else {
			require.True(t, fromThisHost)
			require.Contains(t, text, listenerAddr.String())
		}
	})
}

func FuzzOffer(f *testing.F) {
	for _, o := range []offer{{dialer: dialerAddr, listener: listenerAddr}, {inDir: true, dialer: otherHost, listener: otherHost}} {
		f.Add(o.marshal()[len(offerTag):])
	}
	p := New(Config{Dir: "/dir"})
	f.Fuzz(func(t *testing.T, b []byte) {
		o, err := p.offerIn(&verbs.RejectError{Data: append([]byte(offerTag), b...)}, dialerAddr, listenerAddr)
		if err == nil {
			require.Regexp(t, `^(@|/dir/)rdmaconn-[0-9a-f]{32}$`, p.socketName(o))
			require.Equal(t, []netip.AddrPort{dialerAddr, listenerAddr}, []netip.AddrPort{o.dialer, o.listener})
		} else if err != errNotDirect {
			require.ErrorIs(t, err, verbs.ErrProtocol)
		}
	})
}
