package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file opens the first connection of an upgrade, and decides what becomes of it.
// claim.go opens the second.

// The reasons why a stream is not upgraded, other than a claim that failed.
var (
	errNoAdapters   = errors.New("none of the dialer's providers is an adapter")
	errNotOverTCP   = errors.New("the listener was not reached over TCP")
	errNoOffer      = errors.New("the listener made no offer; it has to set ListenConfig.Upgrade")
	errEmptyOffer   = errors.New("the listener offered no adapter's address")
	errOfferExpired = errors.New("the adapters did not connect in the time that there was")
)

// errMoved is the reason why an upgraded stream's first connection is not in use.
var errMoved = errors.New("it connected, and the stream was upgraded from it")

// ValidateUpgradeTo checks the value of Config.UpgradeTo.
func ValidateUpgradeTo(prefixes []netip.Prefix) error {
	for i, p := range prefixes {
		if !p.IsValid() || p.Addr().Is4In6() {
			return fmt.Errorf("UpgradeTo[%d] (%v) is not an IPv4 or IPv6 prefix", i, p)
		}
	}
	return nil
}

// CheckUpgradeProviders returns an error if none of an end's providers can make the first
// connection of an upgrade.
func CheckUpgradeProviders(given []provider.Provider) error {
	usable, _ := Filter{Network: AnyNetwork}.Apply(given)
	if !slices.ContainsFunc(usable, isOverTCP) {
		return errors.New("an upgrade begins on software iWARP, which Providers leaves out")
	}
	return nil
}

// upgradeStream is Stream for a dial that has Upgrade set.
func upgradeStream(ctx context.Context, cfg Config) (Conn, Outcome, error) {
	providers, err := cfg.Select(cfg.Providers)
	if err == nil {
		err = CheckUpgradeProviders(cfg.Providers)
	}
	if err != nil {
		return Conn{}, Outcome{}, err
	}
	if !slices.ContainsFunc(providers, isAdapter) {
		return streamWithoutUpgrade(ctx, cfg, errNoAdapters)
	}
	began := time.Now()
	first, outcome, err := openStream(ctx, firstConfig(cfg))
	switch {
	case err != nil && cfg.Paths != nil && ctx.Err() == nil:
		// The caller's paths may lead where TCP does not.
		return streamWithoutUpgrade(ctx, cfg, fmt.Errorf("%w: %v", errNotOverTCP, err)) //nolint:errorlint // only text
	case err != nil:
		return Conn{}, outcome, err
	case first.Single == nil:
		outcome.NotUpgraded = errNotOverTCP.Error()
		return first, outcome, nil
	}
	u := &upgrader{Config: cfg, first: first.Single, info: first.Single.Info(), outcome: outcome, began: began}
	return u.finish(ctx)
}

// isAdapter is true for a simulated adapter too.
func isAdapter(p verbs.Provider) bool { return p.Backend() != provider.Software }

func isOverTCP(p verbs.Provider) bool { return p.Traits().OverTCP }

// firstConfig returns the settings for the first connection of a dial that has cfg.
func firstConfig(cfg Config) Config {
	cfg.asks = &upgrade.Request{Adapters: true, Multipath: cfg.Paths != nil}
	cfg.admitsTCP = true
	if cfg.Paths == nil {
		return cfg
	}
	// No requirement has been checked for this connection, so it only fetches the offer.
	cfg.Paths = nil
	cfg.PlainTCP = false
	cfg.Options.FailureTimeout = cfg.Options.Timeout() / 2
	cfg.Providers = slices.DeleteFunc(slices.Clone(cfg.Providers), func(p provider.Provider) bool {
		return !isOverTCP(p.(verbs.Provider)) // Select has checked the type
	})
	return cfg
}

// streamWithoutUpgrade dials as if Upgrade were not set, and reports why.
func streamWithoutUpgrade(ctx context.Context, cfg Config, why error) (Conn, Outcome, error) {
	conn, outcome, err := openStream(ctx, cfg)
	if err != nil {
		return Conn{}, outcome, noteOnFailure(err, why)
	}
	outcome.NotUpgraded = why.Error()
	return conn, outcome, nil
}

// noteOnFailure adds to the error of a dial why its upgrade had failed before.
func noteOnFailure(err, why error) error {
	if errors.Is(why, errNoAdapters) || errors.Is(why, errNotOverTCP) {
		return err
	}
	return withNote(err, "and no upgrade: "+why.Error())
}

// An upgrader holds a first connection that has not been committed.
type upgrader struct {
	Config
	first   *stream.Conn
	info    verbs.Info // first's
	outcome Outcome    // first's
	began   time.Time
	offer   upgrade.Offer
}

// finish returns the upgraded stream if it can, and otherwise the best that is allowed.
func (u *upgrader) finish(ctx context.Context) (Conn, Outcome, error) {
	p := u.info.Path.Provider.(verbs.Provider)
	if isAdapter(p) || isLocal(p) {
		conn, err := commit(u.first)
		return conn, u.outcome, err
	}
	second, outcome, why := u.claim(ctx)
	if why == nil {
		dropUncommitted(u.first, u.Options.Timeout())
		left := Attempt{Provider: p, Addr: u.info.Remote, Err: errMoved}
		outcome.Others = slices.Concat(outcome.Others, u.outcome.Others, []Attempt{left})
		outcome.Reached = u.outcome.Reached
		second.Local, second.Remote = u.info.Local, u.info.Remote
		return second, outcome, nil
	}
	if ctx.Err() != nil {
		dropUncommitted(u.first, u.Options.Timeout())
		return Conn{}, u.outcome, &ContextError{Err: ctx.Err()}
	}
	if u.Paths != nil || !u.Admits(p) || u.offer.MustMove {
		dropUncommitted(u.first, u.Options.Timeout())
		return streamWithoutUpgrade(ctx, u.Config, why)
	}
	if err := u.first.Commit(); err != nil {
		// The first connection has ended meanwhile.
		u.first.Abort()
		return streamWithoutUpgrade(ctx, u.Config, why)
	}
	u.outcome.NotUpgraded = why.Error()
	if attempts, ok := errors.AsType[AttemptsError](why); ok {
		u.outcome.Others = append(u.outcome.Others, attempts...)
		u.outcome.FellBack = u.outcome.FellBack || slices.ContainsFunc(attempts, hadRoute)
	}
	return Conn{Single: u.first}, u.outcome, nil
}

// hadRoute reports whether an adapter of this host leads to the address that a tried.
func hadRoute(a Attempt) bool {
	_, skipped := errors.AsType[recentFailureError](a.Err)
	return skipped || rankOf(a.Err) != rankNoDevice || errors.Is(a.Err, verbs.ErrUnusable)
}

// claim reads the listener's offer, and opens a stream that takes it.
func (u *upgrader) claim(ctx context.Context) (Conn, Outcome, error) {
	answer := u.first.Peer().Extension
	var err error
	switch {
	case !isOverTCP(u.info.Path.Provider.(verbs.Provider)):
		err = errNotOverTCP
	case !upgrade.HasOffer(answer):
		err = errNoOffer
	default:
		u.offer, err = upgrade.ParseOffer(answer)
	}
	if err != nil {
		return Conn{}, Outcome{}, err
	}
	cfg := u.Config
	cfg.PlainTCP = false
	cfg.Source = netip.Addr{} // it is the first connection's, on a network that has no adapter
	cfg.claim = &claim{token: u.offer.Token, port: u.offer.Port, first: u.info}
	cfg.claim.answered = refusal{at: time.Now(), roundTrip: u.first.HandshakeTime()}
	cfg.claim.addresses, err = u.addressesToFollow()
	if err != nil {
		return Conn{}, Outcome{}, err
	}

	// A timer ends the claim, since a deadline would shorten the adapters' own waits.
	claimCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	timer := time.AfterFunc(time.Until(u.claimDeadline(ctx)), cancel)
	defer timer.Stop()
	second, outcome, err := openStream(claimCtx, cfg)
	if err == nil {
		return second, outcome, nil
	}
	if claimCtx.Err() != nil {
		err = errOfferExpired
	}
	return Conn{}, Outcome{}, fmt.Errorf("could not move to %v: %w", addrsOf(cfg.claim.addresses), err)
}

// claimDeadline leaves time to carry on with the first connection, before the listener
// drops it or the caller gives up.
func (u *upgrader) claimDeadline(ctx context.Context) time.Time {
	// The listener's time began at most one handshake ago.
	deadline := time.Now().Add(u.offer.Hold*3/4 - u.first.HandshakeTime())
	if callers, ok := ctx.Deadline(); ok {
		deadline = instant.Earlier(deadline, callers.Add(-callers.Sub(u.began)/4))
	}
	return deadline
}

// addressesToFollow returns the offered addresses that the dial's settings allow.
func (u *upgrader) addressesToFollow() ([]upgrade.Address, error) {
	if len(u.offer.Addresses) == 0 {
		return nil, errEmptyOffer
	}
	var allowed []upgrade.Address
	for _, a := range u.offer.Addresses {
		covers := func(p netip.Prefix) bool { return p.Contains(a.Addr) }
		wanted := len(u.UpgradeTo) == 0 || slices.ContainsFunc(u.UpgradeTo, covers)
		if wanted && u.Family().Has(a.Addr) && upgrade.Reachable(u.info.Remote.Addr(), a.Addr) {
			allowed = append(allowed, a)
		}
	}
	if len(allowed) == 0 {
		const format = "the listener offered only %v, which UpgradeTo or the network's address family rules out"
		return nil, fmt.Errorf(format, addrsOf(u.offer.Addresses))
	}
	return allowed, nil
}

// dropUncommitted lets the listener drop a racing stream, and frees this end once it has.
// A reset so soon after the handshake could crash a listener's siw.
func dropUncommitted(s *stream.Conn, timeout time.Duration) {
	// Any error means that the connection has ended already.
	_ = s.CloseWrite()
	_ = s.SetReadDeadline(time.Now().Add(timeout))
	go func() {
		defer s.Abort()
		_, _ = s.Read(make([]byte, 1))
	}()
}
