package dial

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Config describes one dial. Its fields are as in conn.Dialer, and the caller
// has checked their ranges.
type Config struct {
	Filter
	Address   string
	Providers []provider.Provider
	// Source has been through NormalizeSource.
	Source        netip.Addr
	Resolver      *net.Resolver
	Options       verbs.Options
	MaxWindow     int
	FallbackDelay time.Duration
	PlainTCP      bool
	Upgrade       bool
	UpgradeTo     []netip.Prefix
	// Paths, if not nil, chooses the paths. Otherwise routing does.
	Paths func(context.Context, PathRequest) (PathPlan, error)
	// ForgetWinner keeps this dial from changing the order of later ones.
	ForgetWinner bool
	// Datagrams means that the dial stands for one of UDP, as far as Options.Control sees.
	Datagrams bool
	// Connecting, if not nil, is called before each try that has a route. Tries at the
	// addresses of an upgrade, and those that add a path to a connection, are left out.
	Connecting func(remote netip.AddrPort)
	// Tracer must not be nil.
	Tracer Tracer

	// asks, if not nil, makes this the first dial of an upgrade, which leaves its stream
	// uncommitted. claim, if not nil, makes it the second.
	asks  *upgrade.Request
	claim *claim
	// local, if not nil, is the provider that a stream over TCP asks to move to.
	local verbs.LocalProvider

	// These are set if the dial may fall back to plain TCP. remotes are Address's, and waited
	// is the part of the failure timeout that has been used.
	remotes []netip.AddrPort
	waited  time.Duration
	search  *search
}

// A Tracer is told what happens during a dial. It is called from many goroutines,
// also after the dial has returned.
type Tracer interface {
	// Stages returns the hook for the stages of one attempt, or nil. Its arguments
	// are zero for the stages that come before any attempt.
	Stages(p provider.Provider, remote netip.AddrPort) verbs.Trace
	// Retry reports a transient failure, and the wait before the next try.
	Retry(failed Attempt, delay time.Duration)
	// AttemptFailed reports that a candidate has been given up.
	AttemptFailed(Attempt)
	// PathEvents returns the hook for a multipath connection's events, or nil.
	PathEvents() func(multipath.Event)
}

// An Outcome says how a dial went. After a failure, only Remote is set. A listener
// describes a connection that it has accepted in the same way.
type Outcome struct {
	// Remote is the first candidate's address, or zero if there was none.
	Remote netip.AddrPort
	// Reached is the winner's address. After an upgrade it is the first connection's.
	Reached netip.AddrPort
	// Options are those in force. The path plan may have replaced the class.
	Options verbs.Options
	// ServiceRate is the path plan's. The caller has to enforce it.
	ServiceRate qos.Rate
	// Others are the candidates that did not win.
	Others []Attempt
	// Remembered means that the winner went first because a better candidate failed recently.
	Remembered bool
	// FellBack means that software won, though an adapter has a route to the peer.
	FellBack bool
	// Unapplied has a sentence for each setting that is not in force.
	Unapplied []string
	// NotUpgraded says why a stream stayed where it was, though an upgrade was asked for.
	NotUpgraded string
}

// A Conn is an open byte stream. Exactly one of Single, Multi and Plain is set.
type Conn struct {
	Single *stream.Conn
	Multi  *multipath.Conn
	Plain  *plain.Conn
	// Local and Remote are set if the stream has been upgraded. They are the addresses
	// of the first connection, which are the ones that the application sees.
	Local, Remote netip.AddrPort
}

// Stream opens a byte stream, over several paths if the path plan asks for that.
func Stream(ctx context.Context, cfg Config) (conn Conn, outcome Outcome, err error) {
	if cfg.PlainTCP {
		conn, outcome, err = streamOrPlain(ctx, cfg)
	} else {
		conn, outcome, err = rdmaStream(ctx, cfg)
		err = suggestPlainTCP(err)
	}
	if err == nil {
		cfg.explainNotLocal(conn, &outcome)
	}
	return conn, outcome, err
}

// rdmaStream is Stream with no fallback to plain TCP.
func rdmaStream(ctx context.Context, cfg Config) (Conn, Outcome, error) {
	if cfg.Upgrade {
		return upgradeStream(ctx, cfg)
	}
	return openStream(ctx, cfg)
}

// openStream is Stream with no upgrade, or one of the two dials of an upgrade.
func openStream(ctx context.Context, cfg Config) (Conn, Outcome, error) {
	if cfg.Paths == nil && cfg.claim == nil {
		cfg.local = cfg.Local(cfg.Providers)
	}
	conn, outcome, err := run(ctx, cfg, func(ctx context.Context, d *dialer) (Conn, error) {
		if (d.plan.Together && len(d.candidates) > 1) || d.plan.Survive != "" {
			return d.dialMultipath(ctx)
		}
		return d.dialSingle(ctx)
	})
	if conn.isOnLocal() {
		outcome.FellBack = false // it is software, but better than an adapter
	}
	if conn.Multi != nil {
		outcome.Others = nil // the other candidates are in use too
	}
	return conn, outcome, err
}

// dialSingle opens a stream over the first candidate that connects.
func (d *dialer) dialSingle(ctx context.Context) (Conn, error) {
	// The listener holds a racing stream back until it is committed, so that its
	// application never accepts an attempt that lost.
	racing := len(d.candidates) > 1 || d.asks != nil || d.claim != nil
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (singleStream, error) {
		return d.dialPreferringLocal(ctx, p, path, stream.Config{Options: o, MaxWindow: d.MaxWindow, Racing: racing})
	}
	s, err := race(ctx, d, open, singleStream.Abort)
	if err != nil {
		return Conn{}, err
	}
	if s.unused.Provider != nil {
		d.skipped = append(d.skipped, s.unused)
	}
	if racing && d.asks == nil {
		return commit(s.Conn)
	}
	return Conn{Single: s.Conn}, nil
}

// commit tells the listener that s won the race.
func commit(s *stream.Conn) (Conn, error) {
	if err := s.Commit(); err != nil {
		return Conn{}, verbs.AtStage(verbs.StageConnect, err)
	}
	return Conn{Single: s}, nil
}

// An OpenFunc tries once to connect along path.
type OpenFunc[T any] func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (T, error)

var errEndpointPaths = fmt.Errorf("%w: an endpoint has one path, so it cannot survive a failure "+
	"or use paths together; dial one endpoint on each path", errors.ErrUnsupported)

// InTurn calls open for one candidate at a time, for a peer that would take each
// attempt for a connection. It refuses a path plan that needs several paths.
func InTurn[T any](ctx context.Context, cfg Config, open OpenFunc[T]) (T, Outcome, error) {
	return run(ctx, cfg, func(ctx context.Context, d *dialer) (T, error) {
		if d.plan.Together || d.plan.Survive != "" {
			var zero T
			return zero, verbs.AtStage(verbs.StagePaths, errEndpointPaths)
		}
		d.kind = gate.Endpoint
		return tryInTurn(ctx, d, open)
	})
}

// run lists the candidates and calls connect. If the planned paths turn out to be
// stale, it does both once more with a new plan.
func run[T any](
	ctx context.Context, cfg Config, connect func(context.Context, *dialer) (T, error),
) (T, Outcome, error) {
	var zero T
	d := &dialer{Config: cfg}
	if err := d.listCandidates(ctx); err != nil {
		return zero, d.failure(), err
	}
	result, err := connect(ctx, d)
	if d.Paths != nil && errors.Is(err, verbs.ErrStalePath) {
		fresh := &dialer{Config: cfg, redial: true}
		if err := fresh.listCandidates(ctx); err != nil {
			return zero, d.failure(), err
		}
		d = fresh
		result, err = connect(ctx, d)
	}
	if err != nil && d.claim != nil {
		err = d.claimFailed(err)
	}
	if err != nil {
		return zero, d.failure(), err
	}
	return result, d.success(), nil
}

// A dialer is the state of one pass over the candidates of one dial.
type dialer struct {
	Config
	kind    gate.Kind
	redial  bool        // an earlier pass found its paths stale
	request PathRequest // what Paths was asked
	plan    PathPlan    // what Paths answered

	candidates []candidate
	skipped    AttemptsError // the ways to connect that were not among the candidates
	winner     *candidate
	deadline   time.Time // when the failure timeout runs out; set with winner
	unapplied  []string
}

func (d *dialer) failure() Outcome {
	if len(d.candidates) == 0 {
		return Outcome{}
	}
	return Outcome{Remote: d.candidates[0].remote}
}

func (d *dialer) success() Outcome {
	return Outcome{
		Remote:      d.candidates[0].remote,
		Reached:     d.winner.remote,
		Options:     d.Options,
		ServiceRate: d.plan.ServiceRate,
		Others:      append(d.others(), d.skipped...),
		Remembered:  !d.winner.demoted && d.anyCandidate(d.wasPassedOver),
		FellBack:    d.fellBack(),
		Unapplied:   d.unapplied,
	}
}

// others lists the candidates that did not win.
func (d *dialer) others() []Attempt {
	attempts := make([]Attempt, 0, len(d.candidates))
	for i := range d.candidates {
		if c := &d.candidates[i]; c != d.winner {
			attempts = append(attempts, c.attempt())
		}
	}
	return attempts
}

// allFailed returns the error of a dial that has no winner. If the caller's context kept a
// candidate from being tried, that is the candidate's error.
func (d *dialer) allFailed(ctx context.Context) error {
	attempts := AttemptsError(d.others())
	explained := slices.ContainsFunc(attempts, func(a Attempt) bool { return rankOf(a.Err) >= rankRejected })
	untried := slices.IndexFunc(attempts, func(a Attempt) bool { return errors.Is(a.Err, errNotTried) })
	if ctx.Err() == nil || explained || untried < 0 {
		return attempts
	}
	if why := interruption(ctx); rankOf(why) == rankContext || !d.anyCandidate((*candidate).wasTried) {
		attempts[untried].Err = why
	}
	return attempts
}

// wasPassedOver reports whether c would have gone before the winner, but for a recent failure.
func (d *dialer) wasPassedOver(c *candidate) bool {
	return c.demoted && c.preference < d.winner.preference
}

func (d *dialer) fellBack() bool {
	return d.winner.isSoftware() && d.anyCandidate(func(c *candidate) bool {
		hasRoute := c.wasTried() || d.wasPassedOver(c) || errors.Is(c.err, verbs.ErrUnusable)
		return c.provider.Backend() == provider.Adapter && hasRoute
	})
}
