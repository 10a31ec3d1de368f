package verbs

import (
	"context"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Options are the user's settings for a connection.
type Options struct {
	Class qos.Class
	// FailureTimeout bounds the time to notice a dead peer. Zero means
	// qos.DefaultFailureTimeout.
	FailureTimeout time.Duration
	// Timers holds only what the user set, so that a back end can report the
	// ones that it cannot apply.
	Timers qos.Timers
	// BusyPoll is how long Wait spins, yielding the processor, before it parks. Zero
	// leaves that to a spin.Policy, and a negative value means not at all.
	BusyPoll time.Duration
	// Control is applied by a provider with the OverTCP trait to each socket with which it
	// connects or listens. For any other provider, its caller asks Control first.
	Control Control
	// Trace, if not nil, is told when each stage of opening begins and ends.
	Trace Trace
	// PortOpen, if not nil, is called during Connect if the back end learns that
	// the peer's port is open before the listener answers, as TCP's handshake shows. local
	// is this end's address, if that is known.
	PortOpen func(local netip.AddrPort)
	// MayBePlain tells a TCPProvider that the server may speak no RDMA. Connect then adds a
	// line end to the private data, so that a server which reads lines answers at once.
	MayBePlain bool
}

// Timeout returns the failure timeout in force.
func (o Options) Timeout() time.Duration {
	if o.FailureTimeout == 0 {
		return qos.DefaultFailureTimeout
	}
	return o.FailureTimeout
}

// QPConfig configures a queue pair. The back end lowers its sizes to what the
// device allows, and reports the result in Caps.
type QPConfig struct {
	Options
	// Domain is a protection domain to share, or nil for a new one. One of
	// another device or back end gives ErrForeignDomain.
	Domain Domain
	// SendDepth and RecvDepth are the work requests that each queue holds.
	SendDepth, RecvDepth int
	// MaxSegments is the most segments in one work request.
	MaxSegments int
	// MaxInline is the most bytes in an Inline request. A back end that copies
	// anyway grants more than was asked.
	MaxInline int
	// Credited means that the owner sends only what the peer has posted receives
	// for. A Send that goes unanswered then shows a dead peer, and not a slow one.
	Credited bool
}

// A QP is a reliable connected queue pair with its completion queue.
//
// Calls to PostSend must not overlap each other. The same holds for calls to
// PostRecv, and for calls to Poll and Wait together. Every other combination is
// safe. These methods allocate nothing in the steady state, and do not keep the
// slices of requests or segments that they are given. Only Wait blocks.
//
// A software back end may do its work only inside Poll and Wait. Once the
// connection is open its owner must therefore keep calling one of them, with gaps
// of a few milliseconds at most. The back end then sends keepalives, and fails
// with ErrPeerLost within the failure timeout if the peer stops answering,
// whether the connection is idle or busy.
type QP interface {
	Caps() Caps
	// Domain returns the queue pair's protection domain.
	Domain() Domain
	// Info describes the connection, once it is open.
	Info() Info
	// Delivery describes the progress of an open connection. It is safe beside
	// every other call, also after Close. It may cost a system call.
	Delivery() Delivery

	// PostSend starts the requests, which run in order. A request holds a slot
	// of the send queue until its completion, or a later request's, has been
	// polled. The caller keeps within Caps and posts only on an open
	// connection; Reads beyond the negotiated depth wait their turn. An error
	// means that the queue pair has failed, and Poll will say why.
	PostSend(wrs []SendWR) error
	// PostRecv adds buffers for incoming Sends and immediate data. It works
	// before the connection opens.
	PostRecv(wrs []RecvWR) error

	// Poll fills cs with completions, each queue's in order, and returns their
	// number. Only work that succeeded has a completion. If the queue pair has
	// failed, been disconnected or been closed, Poll first returns the remaining
	// completions. Every later call returns the cause, and no posted buffer is
	// touched again.
	Poll(cs []Completion) (int, error)
	// Wait is like Poll, but parks on Go's poller until there is something to
	// return, or until Interrupt makes it return (0, nil).
	Wait(cs []Completion) (int, error)
	// Interrupt ends the Wait in progress, or else the next one that would park.
	Interrupt()

	// Close disconnects without waiting for the peer, abandons unfinished work
	// and frees the queue pair. When it returns, the disconnection has been sent,
	// and no posted buffer is touched again. Poll and Wait then give
	// net.ErrClosed.
	Close() error
}

// An ActiveQP is the queue pair of the end that dials.
type ActiveQP interface {
	QP
	// Connect performs the handshake, once, and returns the peer's answer. It
	// gives up after the failure timeout, and at once when ctx ends. Whatever
	// the outcome, the caller closes the queue pair.
	Connect(ctx context.Context, p Params) (Params, error)
}

// Info describes an open connection.
type Info struct {
	Local, Remote netip.AddrPort
	// Path is the path in use. Its figures may be unknown.
	Path provider.Path
	// InitiatorDepth and ResponderDepth are the RDMA Reads that this end may
	// have in flight, and serves at once. With a depth of 0 OpRead is an error.
	InitiatorDepth, ResponderDepth int

	// Timers are the values in force. A timer that the back end lacks is zero.
	Timers qos.Timers
	// SuggestedAckTimeout is the ACK timeout that the fabric or the peer
	// proposed, or zero.
	SuggestedAckTimeout time.Duration
	// DetectionTime is the longest that a dead peer goes unnoticed, or zero if
	// nothing bounds that, as where a proxy could answer for the peer.
	DetectionTime time.Duration
	// HearsProcess means that the peer's acknowledgements need its process to run, if it
	// is a software end too. The connection then outlasts DetectionTime only while it does.
	HearsProcess bool
	// Lingers means that work which has completed still reaches the peer after
	// Close, as what was written to a TCP socket does.
	Lingers bool
	// PeerMaySendFirst means that the handshake lets the peer send before this
	// end has sent anything. Older iWARP handshakes do not.
	PeerMaySendFirst bool
	// ClassApplied means that this end's packets carry the class asked for.
	ClassApplied bool
	// PeerClass is the class that the handshake says the peer uses, if it does.
	PeerClass qos.Class
	// Unapplied has a sentence for each setting of the user's that is not in
	// force. It begins with the setting's name, such as "Timers.QP.AckTimeout".
	Unapplied []string
}
