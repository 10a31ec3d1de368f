package stream

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures one end of a stream.
type Config struct {
	verbs.Options
	// MaxWindow bounds the receive window. Zero means DefaultMaxWindow.
	MaxWindow int
	// Probe, Racing and Extension go into this end's Hello. Accept takes Probe
	// from the request, and ignores Racing.
	Probe, Racing bool
	Extension     Extension
	// NoPostCloseWrite makes every write fail once the peer has closed, even the one
	// short write that a PostCloseWrite would discard.
	NoPostCloseWrite bool
}

func (cfg *Config) qpConfig() verbs.QPConfig {
	return verbs.QPConfig{
		Options:     cfg.Options,
		SendDepth:   SendDepth,
		RecvDepth:   RecvDepth,
		MaxSegments: 1,
		MaxInline:   wantedInline,
		Credited:    true,
	}
}

// connectParams allows one RDMA Read each way, which is how iWARP proves delivery.
func connectParams(h *Hello) verbs.Params {
	return verbs.Params{PrivateData: h.marshal(), InitiatorDepth: 1, ResponderDepth: 1}
}

// Dial opens a stream along path, in one attempt.
func Dial(ctx context.Context, p verbs.Provider, path provider.Path, cfg Config) (*Conn, error) {
	qp, err := p.NewQP(ctx, path, cfg.qpConfig())
	if err != nil {
		return nil, verbs.AtStage(verbs.StageQP, err)
	}
	c := newConn(qp, &cfg)
	hello, err := c.prepare(&cfg)
	if err != nil {
		c.Abort()
		return nil, err
	}
	hello.version = extensionVersion
	hello.Probe = cfg.Probe
	hello.Racing = cfg.Racing
	began := time.Now()
	reply, err := qp.Connect(ctx, connectParams(&hello))
	c.roundTrip.handshake = time.Since(began)
	if err == nil {
		c.peer, err = ParseHello(reply.PrivateData)
	}
	if err != nil {
		c.Abort()
		return nil, verbs.AtStage(verbs.StageConnect, withRefusalReason(err))
	}
	c.start()
	// On iWARP the accepting end may not be allowed to send until it has received
	// something.
	if !c.peer.Extended() || !qp.Info().PeerMaySendFirst {
		c.sendFirstMessage()
	}
	return c, nil
}

// Accept opens a stream for req, whose parsed private data is peer. It uses up
// req whether it succeeds or fails.
func Accept(ctx context.Context, req verbs.Request, peer Hello, cfg Config) (*Conn, error) {
	qp, err := req.NewQP(cfg.qpConfig())
	if err != nil {
		_ = req.Reject(Refusal(err)) // the peer may have gone
		return nil, verbs.AtStage(verbs.StageQP, err)
	}
	c := newConn(qp, &cfg)
	hello, err := c.prepare(&cfg)
	if err != nil {
		_ = req.Reject(Refusal(err)) // the peer may have gone
		c.Abort()
		return nil, err
	}
	hello.version = peer.version
	hello.Probe = peer.Probe
	began := time.Now()
	if err := req.Accept(ctx, connectParams(&hello)); err != nil {
		c.Abort()
		return nil, verbs.AtStage(verbs.StageAccept, err)
	}
	c.roundTrip.handshake = time.Since(began)
	c.peer = peer
	c.start()
	return c, nil
}

func newConn(qp verbs.QP, cfg *Config) *Conn {
	c := &Conn{qp: qp, timeout: cfg.Timeout()}
	c.device = deviceCalls{conn: c, slow: !qp.Caps().Unregistered}
	c.account = newAccount(qp, &c.device)
	c.roundTrip.qp = qp
	c.closing.postCloseWrite.used = cfg.NoPostCloseWrite
	c.in.placer, _ = qp.(verbs.DirectPlacer)
	c.driver.Init(qp, (*handler)(c))
	return c
}

// prepare gives c its memory, posts its receives, and returns this end's Hello.
// It runs without the lock, because no other goroutine has c yet.
func (c *Conn) prepare(cfg *Config) (Hello, error) {
	caps := c.qp.Caps()
	if depth := min(caps.SendDepth, caps.RecvDepth); depth < minQueueDepth {
		return Hello{}, verbs.AtStage(verbs.StageQP,
			fmt.Errorf("the device's queues hold %d requests, and a stream needs %d", depth, minQueueDepth))
	}
	err := cfg.Trace.Run(verbs.StageMemory, func() error {
		return c.allocate(caps, cmp.Or(cfg.MaxWindow, DefaultMaxWindow))
	})
	if err != nil {
		return Hello{}, err
	}
	if err := c.in.queue.repost(c.qp); err != nil {
		return Hello{}, verbs.AtStage(verbs.StageQP, err)
	}
	c.in.granted = c.in.queue.creditLimit()
	table := c.in.window.base.region
	return Hello{
		dscp:        cfg.Class.DSCP(),
		Extension:   cfg.Extension,
		credits:     c.in.granted,
		table:       remoteBuffer{addr: table.Addr, key: table.RemoteKey, len: tableSlots},
		firstBuffer: c.in.window.announceBase(),
	}, nil
}

// allocate registers all the memory that the stream cannot do without, so that it
// carries on when the process later runs out of lockable memory.
func (c *Conn) allocate(caps verbs.Caps, maxWindow int) error {
	in, out := &c.in, &c.out
	sendDepth := min(caps.SendDepth, SendDepth)
	out.queue = sendQueue{depth: sendDepth, maxInline: caps.MaxInline, immediate: caps.Immediate}
	in.queue.setDepth(min(caps.RecvDepth, RecvDepth))
	out.direct = sendsDirectly(caps)
	scale := (maxWindow + DefaultMaxWindow - 1) / DefaultMaxWindow
	out.pieceLen = scale * pieceLen
	out.joinedLen = scale * joinedLen
	if caps.Offloaded {
		out.maxLockedWrite = caps.MaxInline
	}

	bounceLen := baseBounce
	if c.account.pinned() {
		bounceLen = limitedBounce
	}
	controlLen := slotLen << bits.Len(uint(sendDepth-1)) // rounded up to a power of two
	if out.direct {
		bounceLen = 0
		// Everything is sent inline, so a control buffer is free again after one batch.
		controlLen = maxBatch * slotLen
	}
	wordsLen := in.queue.depth * wordLen
	if caps.Immediate {
		wordsLen = 0
	}
	local, err := c.registerBase(caps, maxWindow, bounceLen+controlLen+wordsLen)
	if err != nil {
		return err
	}
	cut := func(n int) verbs.Segment {
		seg := verbs.Segment{Buf: local.Buf[:n:n], Key: local.Key}
		local.Buf = local.Buf[n:]
		return seg
	}
	out.bounce = bounceBuffer{account: &c.account, maxSize: maxWindow, base: cut(bounceLen)}
	out.queue.controlBufs = cut(controlLen)
	in.queue.words = cut(wordsLen)
	out.bounce.shrink(&out.queue)
	if out.direct {
		// The extra quarter covers bytes that have arrived, but have had no completion.
		window := max(maxWindow, guaranteedBuffer)
		out.queue.signalBytes = window / 4
		out.queue.byteLimit = window + out.queue.signalBytes
	}
	return nil
}

// registerBase makes the base window, and returns extra more bytes for this end's
// own use. They share the window's registration, because a second registration
// would cost as much again. The peer can therefore reach them, but they hold only
// what it sends or is being sent.
func (c *Conn) registerBase(caps verbs.Caps, maxWindow, extra int) (verbs.Segment, error) {
	access := verbs.RemoteWrite
	if caps.Quirks.EarlyCompletion {
		access |= verbs.RemoteRead // an iWARP peer proves delivery by reading the table
	}
	size := baseWindow
	if !caps.Unregistered {
		size += extra
	}
	var region *verbs.Region
	var err error
	if sparse, ok := c.account.domain.(verbs.SparseDomain); ok && size == verbs.SparseLen {
		region, c.in.window.trimBase = sparse.AllocSparse(access)
	} else if region, err = c.account.domain.Alloc(size, access); err != nil {
		return verbs.Segment{}, err
	}
	var own verbs.Segment
	if caps.Unregistered {
		own.Buf = make([]byte, extra)
	} else {
		own = region.Segment(baseWindow, extra)
	}
	region.Buf = region.Buf[:baseWindow]
	c.in.window.init(&c.account, &c.roundTrip, region, maxWindow)
	return own, nil
}

// sendsDirectly reports whether a back end needs no bounce buffer.
func sendsDirectly(caps verbs.Caps) bool { return caps.Unregistered && caps.MaxInline >= baseBounce }

// start begins the stream, once the handshake has set c.peer. It takes the lock.
func (c *Conn) start() {
	c.driver.Lock()
	defer c.driver.Unlock()
	in, out := &c.in, &c.out
	if !c.peer.Extended() {
		out.spareCredits = min(spareCredits, c.peer.credits/2)
	} else if prover, ok := c.qp.(verbs.Prover); ok && c.qp.Caps().Quirks.EarlyCompletion {
		prover.ProveWith(in.window.base.region.Segment(proofByteOffset, 1), c.peer.table.addr, c.peer.table.key)
	}
	out.proofs.byCompletion = !c.qp.Caps().Quirks.EarlyCompletion
	out.proofs.automatic = c.canProve()
	out.creditLimit = c.peer.credits - out.spareCredits
	out.scarceCredits = max(c.peer.credits/3, out.spareCredits) - out.spareCredits
	out.targets = append(make([]remoteBuffer, 0, tableSlots), c.peer.firstBuffer)
	in.window.peerSlots = int(min(c.peer.table.len, tableSlots))
	// The buffers in the handshake count as slot 0 of each table.
	out.nextSlot = 1
	in.peerSlot = 1 % c.peer.table.len
	c.driver.SetLazyPolling(true)
	c.driver.Start()
	c.scheduleTrim()
}

// sendFirstMessage sends a credit message, only so that the peer has received
// something. It takes the lock.
func (c *Conn) sendFirstMessage() {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.err == nil && c.out.queue.posted.requests == 0 {
		c.out.queue.addWord(c.grantCredit())
		c.postMayUnlock(nil)
		c.flushControlMayUnlock()
	}
}
