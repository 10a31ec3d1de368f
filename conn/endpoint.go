package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint/regions"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// An Endpoint is a reliable connection that carries messages, RDMA Writes and
// RDMA Reads, and adds nothing of its own to them. It is for protocols such as
// iSER and NVMe over Fabrics. It is safe for concurrent use.
//
// Work is done by blocking calls, such as [Endpoint.Send], or in batches, with
// [Endpoint.Post] and [Endpoint.Wait]. The two mix freely. Work starts in the
// order given, and what the queues have no room for waits its turn.
//
// Work owns its local memory until its call returns or its [Completion] is
// reported, and never touches it afterwards. That memory may be any that the
// host's processor can address; on a device, a [Region] is fastest.
//
// A fault of the connection, or a refusal by either end, ends the endpoint. It
// must still be closed.
type Endpoint struct {
	network string
	qp      verbs.QP
	memory  *regions.Owner

	driver progress.Driver // its lock guards the rest
	binder regions.Binder
	limits EndpointLimits
	config EndpointConfig

	// These are set when the connection opens.
	open          bool
	origin        origin
	local, remote net.Addr
	peerData      []byte

	workQueues
	stats   EndpointStats
	waiting int // goroutines in await
	watches [4]contextWatch

	closed bool
	err    error // why the queue pair is gone
}

// EndpointLimits say what an endpoint can do, as its device and the handshake
// have settled it.
type EndpointLimits struct {
	// These are as in [EndpointConfig], and may be lower than was asked. With an
	// InitiatorDepth of 0 there are no RDMA Reads.
	SendDepth, ReceiveDepth        int
	InitiatorDepth, ResponderDepth int
	// MaxSegments is the most slices that one Work has without their being
	// copied together, and MaxReadSegments the same for an RDMA Read.
	MaxSegments, MaxReadSegments int
	// MaxMessage is the most bytes in one Work.
	MaxMessage int
	// Immediate means that work can carry immediate data. iWARP has none.
	Immediate bool
	// Invalidate means that the peer may revoke an [Exposure] by a Send with
	// invalidate. Otherwise a protocol must not invite that.
	Invalidate bool
	// ReceiverNotReady means that a message which finds no receive is sent again
	// later. Otherwise, as on iWARP, it ends the connection with [ErrProtocol].
	ReceiverNotReady bool
}

// Send sends the concatenation of bufs as one message. It is cancelled as
// [Endpoint.Do] is.
func (e *Endpoint) Send(ctx context.Context, bufs ...[]byte) error {
	return e.do(ctx, &Work{Op: OpSend}, bufs).Err
}

// Receive copies the next message to bufs and returns its size. If ctx ends
// first, or bufs are too small, which is a [SizeError], the message is kept for
// the next call. Messages that arrived before the endpoint failed can still be
// received.
//
// An RDMA Write with immediate data counts as an empty message. [Endpoint.Do]
// returns all that is known of one.
func (e *Endpoint) Receive(ctx context.Context, bufs ...[]byte) (int, error) {
	c := e.do(ctx, &Work{Op: OpReceive}, bufs)
	return c.Len, c.Err
}

// Write places the concatenation of bufs in the peer's memory, by an RDMA Write.
// The peer's program is not told, but finds the bytes there once it has received
// a later message. It is cancelled as [Endpoint.Do] is.
func (e *Endpoint) Write(ctx context.Context, to Remote, bufs ...[]byte) error {
	return e.do(ctx, &Work{Op: OpWrite, Remote: to}, bufs).Err
}

// Read fills bufs from the peer's memory, by an RDMA Read. It is cancelled as
// [Endpoint.Do] is.
func (e *Endpoint) Read(ctx context.Context, from Remote, bufs ...[]byte) error {
	return e.do(ctx, &Work{Op: OpRead, Remote: from}, bufs).Err
}

// Flush returns once all earlier Sends and Writes have reached the peer, which on
// iWARP their own success does not prove. There the proof may be TCP's, so the
// peer may yet refuse one of them. Cancelling Flush does no harm.
func (e *Endpoint) Flush(ctx context.Context) error {
	return e.do(ctx, &Work{Op: OpFlush}, nil).Err
}

// Err returns why the endpoint has ended, or nil if that is not known to have
// happened.
func (e *Endpoint) Err() error {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.opError("endpoint", e.ended())
}

func (e *Endpoint) ended() error {
	if e.closed {
		return net.ErrClosed
	}
	return e.err
}

// Close disconnects, and closes the endpoint's regions and exposures. When it
// returns, neither the device nor a peer touches any of that memory, or any
// work's.
//
// Unfinished Sends, Writes and Reads are abandoned at once. If there are none,
// Close first makes sure that the finished ones have reached the peer, so that
// the process may exit, or else fails within the failure timeout. It does not
// fail because the peer has disconnected first, as [Endpoint.Flush] does.
func (e *Endpoint) Close() error {
	var err error
	if e.qp.Caps().Quirks.SlowRevoke {
		err = e.freeMemory() // its fence needs the connection
	}
	e.driver.Lock()
	if e.closed {
		defer e.driver.Unlock()
		return e.opError("close", net.ErrClosed)
	}
	e.closed = true
	err = cmp.Or(e.finishUp(), err)
	e.fail(net.ErrClosed) // before Poll can take the work for finished
	e.driver.Unlock()
	err = cmp.Or(err, e.abort())
	return opError("close", e.network, e.LocalAddr(), e.RemoteAddr(), err)
}

// Abort is [Endpoint.Close] that never waits for the peer.
func (e *Endpoint) Abort() { _ = e.abort() }

func (e *Endpoint) abort() error {
	defer process.closed(e)
	e.driver.Lock()
	e.closed = true
	e.fail(net.ErrClosed)
	e.inbox = inbox{}
	e.driver.Unlock()
	return e.freeMemory()
}

func (e *Endpoint) freeMemory() error {
	if err := e.memory.Close(); err != net.ErrClosed {
		return err
	}
	return nil
}

// endpointFence is the Endpoint as its protection domain sees it.
type endpointFence Endpoint

// Pass returns after a flush, or else once the connection has ended.
func (f *endpointFence) Pass() {
	e := (*Endpoint)(f)
	err := e.Flush(context.Background())
	if err == nil {
		return
	}
	e.driver.Lock()
	defer e.driver.Unlock()
	for e.closed && e.err == nil {
		e.driver.Sleep() // Close is waiting for the peer
	}
	e.fail(fmt.Errorf("cannot revoke memory: %w", err))
}

// finishUp waits until closing fails no finished work, at either end.
func (e *Endpoint) finishUp() error {
	timeout, caps := e.origin.options.Timeout(), e.qp.Caps()
	if e.unproven {
		return e.drain(timeout)
	}
	if e.stats.Receives > 0 && caps.Quirks.LateAck {
		// An adapter can report a message before it has acknowledged it, and a
		// disconnection would then fail the peer's Send.
		e.unproven = true
		_ = e.drain(min(timeout, progress.CloseGrace))
	}
	return nil
}

// drain waits for proof that the finished work has arrived.
func (e *Endpoint) drain(timeout time.Duration) error {
	if e.sends.waiting.n > 0 {
		return nil
	}
	for t := e.sends.posted.first; t != nil; t = t.next {
		if t.audience != forNobody {
			return nil
		}
	}
	err := e.err
	if err == nil {
		e.abandon(&e.receives.waiting, net.ErrClosed)
		e.driver.Wake()
		var limit progress.Deadline
		limit.Set(&e.driver, time.Now().Add(timeout))
		defer limit.Set(&e.driver, time.Time{})

		flush := e.newTask(&Work{Op: OpFlush}, nil, forNobody)
		e.sends.waiting.push(flush)
		for e.advance(); e.unproven && e.err == nil && !limit.Expired(); {
			e.driver.Wait()
		}
		if !e.unproven {
			return nil
		}
		if err = e.err; err == nil {
			err = fmt.Errorf("%w: no acknowledgement within %v", ErrPeerLost, timeout)
		}
	}
	if errors.Is(err, ErrDisconnected) || errors.Is(err, net.ErrClosed) {
		return nil // one end or the other wanted no more
	}
	return fmt.Errorf("finished work may not have arrived: %w", err)
}

// PrivateData returns what the peer sent in the handshake. On InfiniBand and
// RoCE it is padded with zeros.
func (e *Endpoint) PrivateData() []byte {
	e.driver.Lock()
	defer e.driver.Unlock()
	return slices.Clone(e.peerData)
}

// LocalAddr returns the local address, a [*net.TCPAddr].
func (e *Endpoint) LocalAddr() net.Addr {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.local
}

// RemoteAddr returns the peer's address, a [*net.TCPAddr].
func (e *Endpoint) RemoteAddr() net.Addr {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.remote
}

// Limits says what the endpoint can do.
func (e *Endpoint) Limits() EndpointLimits {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.limits
}

// Info says what the connection got, and why.
func (e *Endpoint) Info() Info {
	e.driver.Lock()
	defer e.driver.Unlock()
	if !e.open {
		return Info{}
	}
	info := e.origin.info(e.qp.Info())
	info.Unapplied = append(info.Unapplied, e.config.unapplied(e.limits)...)
	return info
}

// opError is called with the driver locked.
func (e *Endpoint) opError(op string, err error) error {
	return opError(op, e.network, e.local, e.remote, err)
}
