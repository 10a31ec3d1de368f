package conn

import (
	"errors"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Info describes the path and settings of a connection, and why they were chosen.
type Info struct {
	// Network is "ib", "roce", "iwarp" or "shm", or "tcp" for a plain connection. Backend
	// is the kind of implementation in use.
	Network string
	Backend provider.Backend
	// Path is the path in use.
	Path provider.Path
	// Paths describes each path of a multipath connection, in order of
	// preference. It is nil for other connections. Redundant means that at least
	// two of the paths work now.
	Paths     []PathInfo
	Redundant bool
	// Others are the other ways in which the dial could have connected, each
	// with the reason why it did not.
	Others []Attempt
	// Remembered means that this provider and address were tried first because
	// better ones failed in a recent dial.
	Remembered bool
	// FellBack means that a dial got software, though this host has an adapter for
	// the route. Others says why. Shared memory is no fallback.
	FellBack bool
	// Upgraded means that the stream began over TCP, and moved to an adapter before it was
	// returned. Its LocalAddr and RemoteAddr are those of the first connection.
	Upgraded bool

	// Class is the traffic class asked for, and ClassApplied reports whether this end's
	// packets carry it.
	Class        qos.Class
	ClassApplied bool

	// FailureTimeout is the bound asked for.
	FailureTimeout time.Duration
	// DetectionTime is the longest that a dead peer can go unnoticed on this
	// connection. Zero means that no bound is known: keepalives are off, this end
	// sees no acks on this connection, or it sees only TCP's and cannot tell whether
	// they come from a proxy.
	//
	// If the peer is heard on other connections over the same path, it is not dead. A
	// connection on which nothing gets through then ends within six times as long.
	//
	// Software RoCE probes one connection to each peer at a time. It can therefore
	// take longer to notice that a live peer has dropped an idle connection, if
	// all of the peer's disconnect messages were lost.
	DetectionTime time.Duration
	// Timers are the values in force. A timer that the back end lacks is zero.
	Timers qos.Timers
	// SuggestedAckTimeout is the ACK timeout that the fabric or the peer
	// proposed, or zero.
	SuggestedAckTimeout time.Duration
	// Unapplied has a sentence for each setting that is not in force.
	Unapplied []string
}

func (info Info) isPlain() bool { return info.Backend == provider.Kernel }

// fallback returns the attempts that explain why the connection is plain, or has fallen
// back to software. It leaves out the providers that have no device, or whose turn never came.
func (info Info) fallback() (reasons []Attempt) {
	for _, a := range info.Others {
		hasDevice := !errors.Is(a.Err, ErrNoDevice) || errors.Is(a.Err, verbs.ErrUnusable)
		wasBetter := info.isPlain() || (info.FellBack && a.Provider.Backend() == provider.Adapter)
		if hasDevice && wasBetter && !dial.Attempt(a).WasNeedless() {
			reasons = append(reasons, a)
		}
	}
	return reasons
}

// An origin holds the parts of Info that are known from how a connection was opened.
type origin struct {
	options     verbs.Options
	others      []dial.Attempt
	remembered  bool
	fellBack    bool
	upgraded    bool
	notUpgraded bool
	unapplied   []string
}

func dialOrigin(o dial.Outcome) origin {
	if o.NotUpgraded != "" {
		o.Unapplied = append(slices.Clip(o.Unapplied), "Upgrade: "+o.NotUpgraded)
	}
	o.Options.Trace = nil // the application's hooks may refer to the connection, which a record must not
	return origin{
		options:     o.Options,
		others:      o.Others,
		remembered:  o.Remembered,
		fellBack:    o.FellBack,
		notUpgraded: o.NotUpgraded != "",
		unapplied:   o.Unapplied,
	}
}

// info combines o with what the connection's queue pair reports.
func (o *origin) info(qp verbs.Info) Info {
	info := Info{
		Network:             qp.Path.Provider.Network(),
		Backend:             qp.Path.Provider.Backend(),
		Path:                qp.Path,
		Remembered:          o.remembered,
		FellBack:            o.fellBack,
		Upgraded:            o.upgraded,
		Class:               o.options.Class,
		ClassApplied:        qp.ClassApplied,
		FailureTimeout:      o.options.Timeout(),
		DetectionTime:       qp.DetectionTime,
		Timers:              qp.Timers,
		SuggestedAckTimeout: qp.SuggestedAckTimeout,
		Unapplied:           slices.Concat(qp.Unapplied, o.unapplied),
	}
	if len(o.others) > 0 {
		info.Others = publicAttempts(o.others)
	}
	if info.Class == qos.DefaultClass {
		info.Class = qp.PeerClass
	}
	return info
}
