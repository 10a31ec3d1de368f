package dial

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file opens the stream of a dial that has PlainTCP set. plainsearch.go finds out that
// a server is plain, and plainserver.go remembers it.

// A plainDial is a dial that may fall back to plain TCP.
type plainDial struct {
	Config
	tcp    verbs.TCPProvider
	server *server
}

// streamOrPlain is Stream for a dial that has PlainTCP set.
func streamOrPlain(ctx context.Context, cfg Config) (Conn, Outcome, error) {
	providers, err := cfg.Select(cfg.Providers)
	if err != nil {
		return Conn{}, Outcome{}, err
	}
	tcp, ruledOut := cfg.plainProvider(providers)
	if ruledOut != "" {
		cfg.PlainTCP = false
		conn, outcome, err := rdmaStream(ctx, cfg)
		if _, tried := errors.AsType[AttemptsError](err); tried {
			err = withNote(err, "PlainTCP does not apply, since "+ruledOut)
		}
		return conn, outcome, err
	}
	if err := ctx.Err(); err != nil {
		return Conn{}, Outcome{}, &ContextError{Err: err}
	}
	cfg.remotes, err = cfg.reachableRemotes(ctx, cfg.Tracer.Stages(nil, netip.AddrPort{}))
	if err != nil {
		return Conn{}, Outcome{}, err
	}
	cfg.Options.MayBePlain = true
	key := serverKey{cfg.Filter, providers[0], cfg.Source, cfg.remotes[0]}
	d := &plainDial{Config: cfg, tcp: tcp, server: serverFor(key)}
	return d.open(ctx)
}

// plainProvider returns the provider that opens plain connections, or else says which
// setting rules them out.
func (c *Config) plainProvider(admitted []verbs.Provider) (tcp verbs.TCPProvider, ruledOut string) {
	if c.Paths != nil {
		return nil, "Paths is set"
	}
	for _, p := range admitted {
		if tcp, ok := p.(verbs.TCPProvider); ok {
			return tcp, ""
		}
	}
	return nil, "the network, Backend or Providers rules out software iWARP"
}

// open returns a plain connection if the server is known to be plain, and otherwise tries
// RDMA first.
func (d *plainDial) open(ctx context.Context) (Conn, Outcome, error) {
	began := time.Now()
	known, done := d.server.await(ctx, d.patience(ctx))
	defer done()
	if known != nil && slices.Contains(d.remotes, known.remote) {
		conn, outcome, err := d.dialRemembered(ctx, known)
		ranOut := len(d.remotes) == 1 && time.Since(began) >= d.Options.Timeout()/2
		if err == nil || ctx.Err() != nil || ranOut || !isEvidence(err) {
			return conn, outcome, err
		}
	}

	cfg := d.Config
	if !d.server.knownToSpeakRDMA() { // as at the gate, an answer to another dial starts the time afresh
		cfg.waited = min(time.Since(began), d.Options.Timeout()/2)
	}
	rdmaCtx, search := d.beginSearch(ctx)
	cfg.search = search
	conn, outcome, err := rdmaStream(rdmaCtx, cfg)
	found := search.end(err)
	if err == nil || found == nil || ctx.Err() != nil {
		return conn, outcome, err
	}
	others, _ := errors.AsType[AttemptsError](err)
	if len(others) == 0 {
		others = AttemptsError{{Provider: d.tcp, Addr: found.remote, Err: found}}
	}
	if slices.ContainsFunc(others, adapterHadRoute) {
		found.fellBack.Store(true)
	}
	done() // the dials that wait need not wait for this one's connection
	return d.dialPlain(ctx, found, others, d.Options.Timeout())
}

// patience returns how long the dial waits for another to find out what the server is.
func (d *plainDial) patience(ctx context.Context) time.Duration {
	limit := d.Options.Timeout() / 4 // a little longer than a port check waits
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	return limit
}

// adapterHadRoute reports whether a was an adapter's attempt that could have connected.
func adapterHadRoute(a Attempt) bool { return isAdapter(a.Provider.(verbs.Provider)) && hadRoute(a) }

// isEvidence reports whether the failure of a plain connection says that the server has
// gone, as opposed to something about this host or the caller.
func isEvidence(err error) bool {
	return !verbs.IsControlError(err) && (isRefusal(err) || errors.Is(err, verbs.ErrUnreachable))
}

// dialRemembered opens a plain connection to a server that another dial found to be plain.
func (d *plainDial) dialRemembered(ctx context.Context, known *plainServerError) (Conn, Outcome, error) {
	within := d.Options.Timeout()
	if len(d.remotes) > 1 {
		within /= 2 // the other addresses get the rest
	}
	skipped := Attempt{Provider: d.tcp, Addr: known.remote, Err: rememberedError{known}}
	conn, outcome, err := d.dialPlain(ctx, known, []Attempt{skipped}, within)
	outcome.Remembered = err == nil
	return conn, outcome, err
}

// dialPlain opens a new TCP connection to the server that was found. others are the
// attempts that came before it.
func (d *plainDial) dialPlain(
	ctx context.Context, found *plainServerError, others []Attempt, within time.Duration,
) (Conn, Outcome, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, within, connectTimeoutError(within))
	defer cancel()
	if d.Connecting != nil {
		d.Connecting(found.remote)
	}
	var c net.Conn
	err := d.Tracer.Stages(plain.Provider{}, found.remote).Run(verbs.StageConnect, func() (err error) {
		c, err = d.tcp.DialPlain(ctx, d.query(found.remote), d.Options)
		return explainInterruption(ctx, err, nil)
	})
	outcome := Outcome{Remote: d.remotes[0]}
	if err != nil {
		if isEvidence(err) {
			d.server.forget(found)
		}
		failed := Attempt{Provider: plain.Provider{}, Addr: found.remote, Err: err}
		d.Tracer.AttemptFailed(failed)
		return Conn{}, outcome, AttemptsError{failed}
	}
	if d.server.beginRecheck(found) {
		go d.recheck(d.valuesForControl(ctx), found)
	}
	outcome.Reached = found.remote
	outcome.Options = d.Options
	outcome.Others = others
	outcome.FellBack = found.fellBack.Load()
	if d.Upgrade {
		outcome.NotUpgraded = "the server speaks no RDMA"
	}
	stream, server := plain.New(c, nil, d.Options), d.server
	stream.OnUnanswered(func() { server.doubt(found) })
	return Conn{Plain: stream}, outcome, nil
}

func (c *Config) query(remote netip.AddrPort) verbs.Query {
	return verbs.Query{Local: c.Source, Remote: remote, Class: c.Options.Class}
}

// suggestPlainTCP adds the remedy to the error of a stream that may have met a plain server.
func suggestPlainTCP(err error) error {
	signs := []error{verbs.ErrOtherProtocol, verbs.ErrHungUp, verbs.ErrOnlyPlain}
	attempts, _ := err.(AttemptsError) //nolint:errorlint // it is never wrapped
	for i, a := range attempts {
		silence, _ := errors.AsType[unansweredError](a.Err)
		matches := func(sign error) bool { return errors.Is(a.Err, sign) }
		if !isLocal(a.Provider) && (silence.contact == portOpen || slices.ContainsFunc(signs, matches)) {
			attempts[i].Err = fmt.Errorf("%w (for a plain TCP server, set Dialer.PlainTCP)", a.Err)
		}
	}
	return err
}
