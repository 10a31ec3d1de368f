//go:build linux && (hardware || lab)

package hardware

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	exposedSize = 1 << 20
	maxMessage  = 70_001
)

// sizes lie either side of the inline limit, of the packet sizes and of the
// library's copying.
var sizes = []int{1, 64, 65, 1023, 1025, 4096, 4097, maxMessage}

var endpointConfig = conn.EndpointConfig{ReceiveDepth: 4, ReceiveSize: maxMessage}

// requests listens, prints its address, and gives each request to the next of answers.
func (e *end) requests(ctx context.Context, answers ...func(*conn.EndpointRequest) error) error {
	l, err := e.listenConfig().ListenEndpoint(ctx, e.Network, e.anyPort())
	if err != nil {
		return err
	}
	defer l.Close()
	e.printf("%v", l.Addr())
	for _, answer := range answers {
		req, err := l.Next(ctx)
		if err == nil {
			err = answer(req)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitEnd waits for the dialer to disconnect.
func awaitEnd(ctx context.Context, ep *conn.Endpoint) error {
	if _, err := ep.Receive(ctx); err == nil {
		return errors.New("a message arrived that was never sent")
	}
	return ctx.Err()
}

// privateData returns as much as a request, an acceptance and a rejection carry.
func (e *end) privateData() (request, acceptance, rejection []byte) {
	t := e.adapters().(verbs.Provider).Traits()
	return conntest.Bytes(1, t.MaxConnectData), conntest.Bytes(2, t.MaxAcceptData), conntest.Bytes(3, t.MaxRejectData)
}

func acceptPrivateData(ctx context.Context, e *end) error {
	request, acceptance, rejection := e.privateData()
	return e.requests(ctx,
		func(req *conn.EndpointRequest) error {
			return errors.Join(compareBytes(request, req.PrivateData), req.Reject(rejection))
		},
		func(req *conn.EndpointRequest) error {
			ep, err := req.Accept(ctx, conn.EndpointConfig{PrivateData: acceptance})
			if err != nil {
				return err
			}
			defer ep.Abort()
			return errors.Join(compareBytes(request, ep.PrivateData()), ep.Send(ctx), awaitEnd(ctx, ep))
		})
}

func dialPrivateData(ctx context.Context, e *end) error {
	request, acceptance, rejection := e.privateData()
	cfg := conn.EndpointConfig{PrivateData: request}
	ep, err := e.dialer().DialEndpoint(ctx, e.Network, e.target, cfg)
	if err == nil {
		ep.Abort()
		return errors.New("a rejected dial succeeded")
	}
	refusal, ok := errors.AsType[*conn.RejectError](err)
	if !ok || !errors.Is(err, conn.ErrRejected) {
		return fmt.Errorf("want a rejection: %w", err)
	}
	if err := compareBytes(rejection, refusal.Data); err != nil {
		return fmt.Errorf("in the rejection: %w", err)
	}
	if ep, err = e.dialer().DialEndpoint(ctx, e.Network, e.target, cfg); err != nil {
		return err
	}
	defer ep.Abort()
	e.printf("%d bytes in a request, %d in an acceptance, %d in a rejection", len(request), len(acceptance), len(rejection))
	_, err = ep.Receive(ctx) // the listener's Accept has returned
	return errors.Join(err, compareBytes(acceptance, ep.PrivateData()), ep.Close())
}

// An owner is the listener's endpoint, with the memory that it has exposed.
type owner struct {
	*conn.Endpoint
	memory   []byte
	exposure *conn.Exposure
}

// acceptEndpoint serves one endpoint until its dialer is done. If serve is nil,
// the adapter handles the dialer's operations alone.
func acceptEndpoint(serve func(context.Context, owner) error) task {
	return func(ctx context.Context, e *end) error {
		return e.requests(ctx, func(req *conn.EndpointRequest) (err error) {
			o, cfg := owner{memory: conntest.Bytes(listenerSeed, exposedSize)}, endpointConfig
			cfg.Prepare = func(ep *conn.Endpoint) (_ []byte, err error) {
				o.exposure, err = ep.Expose(o.memory, conn.RemoteRead|conn.RemoteWrite)
				if err != nil {
					return nil, err
				}
				return binary.Append(nil, binary.BigEndian, o.exposure.Remote())
			}
			o.Endpoint, err = req.Accept(ctx, cfg)
			if err != nil {
				return err
			}
			defer o.Abort()
			if serve != nil {
				if err := serve(ctx, o); err != nil {
					return err
				}
			}
			return awaitEnd(ctx, o.Endpoint)
		})
	}
}

// A user is the dialer's endpoint, with the name of the owner's memory.
type user struct {
	*conn.Endpoint
	*end
	remote conn.Remote
}

func dialEndpoint(use func(context.Context, user) error) task {
	return func(ctx context.Context, e *end) error {
		ep, err := e.dialer().DialEndpoint(ctx, e.Network, e.target, endpointConfig)
		if err != nil {
			return err
		}
		defer ep.Abort()
		u := user{Endpoint: ep, end: e}
		if _, err := binary.Decode(ep.PrivateData(), binary.BigEndian, &u.remote); err != nil {
			return err
		}
		return use(ctx, u)
	}
}

// ask sends an empty message, and waits for the answer.
func (u user) ask(ctx context.Context) error {
	err := u.Send(ctx)
	if err == nil {
		_, err = u.Receive(ctx)
	}
	return err
}

// answer waits for the user's message, calls do, and replies.
func (o owner) answer(ctx context.Context, do func() error) error {
	if _, err := o.Receive(ctx); err != nil {
		return err
	}
	if err := do(); err != nil {
		return err
	}
	return o.Send(ctx)
}

func echoMessages(ctx context.Context, o owner) error {
	buf := make([]byte, maxMessage)
	for range sizes {
		c, err := o.Do(ctx, conn.Work{Op: conn.OpReceive, Buf: buf})
		if err == nil {
			_, err = o.Do(ctx, conn.Work{Op: conn.OpSend, Buf: buf[:c.Len], Immediate: c.Immediate, HasImmediate: c.HasImmediate})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func sendMessages(ctx context.Context, u user) error {
	buf, limits := make([]byte, maxMessage), u.Limits()
	for i, size := range sizes {
		sent := conn.Work{Op: conn.OpSend, Buf: conntest.Bytes(byte(i), size)}
		if limits.Immediate && i%2 == 0 {
			sent.Immediate, sent.HasImmediate = 0x01020304+uint32(i), true
		}
		got, err := u.Do(ctx, sent)
		if err == nil {
			got, err = u.Do(ctx, conn.Work{Op: conn.OpReceive, Buf: buf})
		}
		if err == nil {
			err = compareBytes(sent.Buf, buf[:got.Len])
		}
		if err == nil && (got.HasImmediate != sent.HasImmediate || (got.HasImmediate && got.Immediate != sent.Immediate)) {
			err = fmt.Errorf("immediate data %#x came back as %#x", sent.Immediate, got.Immediate)
		}
		if err != nil {
			return fmt.Errorf("a message of %d bytes: %w", size, err)
		}
	}
	with := "without"
	if limits.Immediate {
		with = "with"
	}
	u.printf("1 to %d bytes, %s immediate data", maxMessage, with)
	return u.Close()
}

// inPieces covers the owner's memory by op: a piece of each size, then the rest.
func (u user) inPieces(ctx context.Context, op conn.Op, local []byte) error {
	at := 0
	for _, size := range append(sizes[:len(sizes):len(sizes)], exposedSize) {
		piece := local[at:min(at+size, exposedSize)]
		if _, err := u.Do(ctx, conn.Work{Op: op, Buf: piece, Remote: u.remote.At(at)}); err != nil {
			return fmt.Errorf("%d bytes at %d: %w", len(piece), at, err)
		}
		at += len(piece)
	}
	u.printf("%d bytes in %d pieces", at, len(sizes)+1)
	return nil
}

func awaitWrites(ctx context.Context, o owner) error {
	return o.answer(ctx, func() error { return compareBytes(conntest.Bytes(dialerSeed, exposedSize), o.memory) })
}

func writeMemory(ctx context.Context, u user) error {
	if err := u.inPieces(ctx, conn.OpWrite, conntest.Bytes(dialerSeed, exposedSize)); err != nil {
		return err
	}
	return errors.Join(u.ask(ctx), u.Close())
}

func readMemory(ctx context.Context, u user) error {
	got := make([]byte, exposedSize)
	if err := u.inPieces(ctx, conn.OpRead, got); err != nil {
		return err
	}
	return errors.Join(compareBytes(conntest.Bytes(listenerSeed, exposedSize), got), u.Close())
}

func revoke(ctx context.Context, o owner) error {
	if err := o.answer(ctx, o.exposure.Revoke); err != nil && o.Err() == nil {
		return err // otherwise the refusal has overtaken the answer's completion
	}
	return errors.Join(awaitEnd(ctx, o.Endpoint), compareBytes(conntest.Bytes(listenerSeed, exposedSize), o.memory))
}

func useRevoked(op conn.Op) func(context.Context, user) error {
	return func(ctx context.Context, u user) error {
		const size = 1000
		if err := u.Read(ctx, u.remote, make([]byte, size)); err != nil {
			return fmt.Errorf("before the key was revoked: %w", err)
		}
		if err := u.ask(ctx); err != nil {
			return err
		}
		local := conntest.Bytes(dialerSeed, size)
		_, err := u.Do(ctx, conn.Work{Op: op, Buf: local, Remote: u.remote})
		if err == nil && u.Network == "iwarp" && op == conn.OpWrite {
			// The Write has only been sent. The owner sends nothing more, so
			// this waits for the refusal.
			_, err = u.Receive(ctx)
		}
		switch {
		case err == nil:
			return errors.New("the revoked key still works")
		case ctx.Err() != nil:
			return err
		case u.Network == "iwarp": // Linux keeps the peer's reason to itself
			u.printf("the connection ended, and memory is untouched")
		case errors.Is(err, conn.ErrAccess):
			u.printf("refused with ErrAccess, and memory is untouched")
		default:
			return fmt.Errorf("want ErrAccess: %w", err)
		}
		return compareBytes(conntest.Bytes(dialerSeed, size), local)
	}
}
