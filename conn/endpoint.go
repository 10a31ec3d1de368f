package conn

import (
	"context"
	"net"
	"runtime"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
)

// An Endpoint is a reliable connection that carries messages, RDMA Writes and
// RDMA Reads, and adds no headers or messages of its own. It is for protocols such
// as iSER and NVMe over Fabrics. It is safe for concurrent use.
//
// Work is done by blocking calls, such as [Endpoint.Send], or in batches, with
// [Endpoint.Post] and [Endpoint.Wait]. A program may use both. Work starts in the
// order given, and waits if the device's queues are full. With an [EndpointSet], one
// goroutine waits on many endpoints.
//
// Work owns its local memory until its call returns or its [Completion] is
// reported, and never touches it afterwards. That can be any memory that the
// host's processor can address. On a device, a [Region] is fastest. A Read or a
// receive into memory that cannot be written fails with [syscall.EFAULT].
//
// The endpoint ends if the connection fails, or if either end refuses the other's
// work. It must still be closed. One that becomes unreachable is closed by the garbage
// collector, but not while its peer is connected and can reach exposed memory.
type Endpoint struct {
	engine  *endpoint.Endpoint
	network string
	config  EndpointConfig
	cleanup runtime.Cleanup
	// record is filled in before the engine starts, and is read only after that.
	record *record
}

// EndpointLimits say what an endpoint can do, which its device and the handshake
// decide.
type EndpointLimits struct {
	// These are as in [EndpointConfig], and may be lower than was asked. With an
	// InitiatorDepth of 0 there are no RDMA Reads.
	SendDepth, ReceiveDepth        int
	InitiatorDepth, ResponderDepth int
	// MaxSegments is the most slices that one Work can have before they are copied
	// into one buffer. MaxReadSegments is the same limit for an RDMA Read.
	MaxSegments, MaxReadSegments int
	// MaxMessage is the most bytes in one Work.
	MaxMessage int
	// Immediate means that work can carry immediate data. iWARP has none.
	Immediate bool
	// Invalidate means that the peer may revoke an [Exposure] by a Send with
	// invalidate. If it is false, a protocol must not ask the peer to do that.
	// It is false once the endpoint's protection domain is shared.
	Invalidate bool
	// ReceiverNotReady means that a message is retransmitted later if the peer has
	// no receive posted. If it is false, as on iWARP, such a message ends the
	// connection with [ErrProtocol].
	ReceiverNotReady bool
}

// Send sends the concatenation of bufs as one message. See [Endpoint.Do] for what
// happens if ctx ends.
func (e *Endpoint) Send(ctx context.Context, bufs ...[]byte) error {
	defer runtime.KeepAlive(e)
	return e.engine.Do(ctx, &endpoint.Work{Op: endpoint.OpSend}, bufs).Err
}

// Receive copies the next message to bufs and returns its size. If bufs are too
// small, the error is a [SizeError]. In that case, or if ctx ends first, the message
// is kept for the next call. Messages that arrived before the endpoint failed can
// still be received.
//
// An RDMA Write with immediate data counts as an empty message. Use [Endpoint.Do]
// to get its immediate data and its size.
func (e *Endpoint) Receive(ctx context.Context, bufs ...[]byte) (int, error) {
	defer runtime.KeepAlive(e)
	c := e.engine.Do(ctx, &endpoint.Work{Op: endpoint.OpReceive}, bufs)
	return c.Len, c.Err
}

// Write places the concatenation of bufs in the peer's memory, by an RDMA Write.
// The peer's program is not told, but the bytes are there once it has received a
// later message. See [Endpoint.Do] for what happens if ctx ends.
func (e *Endpoint) Write(ctx context.Context, to Remote, bufs ...[]byte) error {
	defer runtime.KeepAlive(e)
	return e.engine.Do(ctx, &endpoint.Work{Op: endpoint.OpWrite, Remote: endpoint.Remote(to)}, bufs).Err
}

// Read fills bufs from the peer's memory, by an RDMA Read. See [Endpoint.Do] for
// what happens if ctx ends.
func (e *Endpoint) Read(ctx context.Context, from Remote, bufs ...[]byte) error {
	defer runtime.KeepAlive(e)
	return e.engine.Do(ctx, &endpoint.Work{Op: endpoint.OpRead, Remote: endpoint.Remote(from)}, bufs).Err
}

// Flush returns once all earlier Sends and Writes have reached the peer. On iWARP
// they can succeed before that. There Flush may rely on TCP's acknowledgement, so
// the peer may still refuse one of them. Cancelling Flush does not end the endpoint.
func (e *Endpoint) Flush(ctx context.Context) error {
	defer runtime.KeepAlive(e)
	return e.engine.Do(ctx, &endpoint.Work{Op: endpoint.OpFlush}, nil).Err
}

// Err returns why the endpoint has ended, or nil if it is not known to have ended.
// After Close or Abort it matches [net.ErrClosed], and still any earlier cause.
func (e *Endpoint) Err() error { return e.engine.Err() }

// Close disconnects, and closes the endpoint's regions and exposures. After it
// returns, neither the device nor a peer touches that memory, or the memory of
// any work.
//
// Unfinished Sends, Writes and Reads are abandoned at once. If there are none,
// Close first waits until the finished ones have reached the peer, so that the
// process may exit. It waits as [Conn.Close] does, and can return [ErrUnproven] if
// it interrupts another call. Unlike [Endpoint.Flush], it does not fail because the
// peer has disconnected first.
func (e *Endpoint) Close() error {
	defer e.forget()
	return e.engine.Close()
}

// Abort is like [Endpoint.Close], but never waits for the peer.
func (e *Endpoint) Abort() {
	_ = e.engine.Abort()
	e.forget()
}

// forget removes a closed endpoint from the process's open connections.
func (e *Endpoint) forget() {
	e.cleanup.Stop()
	process.remove(e.record)
}

// PrivateData returns what the peer sent in the handshake. On InfiniBand and
// RoCE it is padded with zeros.
func (e *Endpoint) PrivateData() []byte { return slices.Clone(e.engine.Connection().PrivateData) }

// LocalAddr returns the local address, a [*net.TCPAddr].
func (e *Endpoint) LocalAddr() net.Addr { return e.engine.Connection().Local }

// RemoteAddr returns the peer's address, a [*net.TCPAddr].
func (e *Endpoint) RemoteAddr() net.Addr { return e.engine.Connection().Remote }

// Limits says what the endpoint can do.
func (e *Endpoint) Limits() EndpointLimits { return EndpointLimits(e.engine.Limits()) }

// Info describes the connection: the path and settings that it uses, and why.
func (e *Endpoint) Info() Info {
	if !e.engine.Started() {
		return Info{}
	}
	return e.record.origin.info(e.engine.Info())
}
