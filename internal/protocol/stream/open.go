package stream

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures one end of a stream.
type Config struct {
	verbs.Options
	// MaxWindow bounds the receive window. Zero means DefaultMaxWindow.
	MaxWindow int
	// Probe, Racing and Extension go into this end's Hello. An acceptor takes
	// Probe from the request, and ignores Racing.
	Probe, Racing bool
	Extension     Extension
	// NoPardon fails every write after the peer's close, even a first short one.
	NoPardon bool
}

func (cfg *Config) qpConfig() verbs.QPConfig {
	return verbs.QPConfig{
		Options:   cfg.Options,
		SendDepth: queueDepth, RecvDepth: queueDepth,
		MaxSegments: 1, MaxInline: inlineWish,
	}
}

// params allows one RDMA Read each way, which is how iWARP proves delivery.
func params(h *Hello) verbs.Params {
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
	hello.version, hello.Probe, hello.Racing = extensionVersion, cfg.Probe, cfg.Racing
	reply, err := qp.Connect(ctx, params(&hello))
	if err == nil {
		c.peer, err = ParseHello(reply.PrivateData)
	}
	if err != nil {
		c.Abort()
		return nil, verbs.AtStage(verbs.StageConnect, explain(err))
	}
	// An iWARP acceptor may not speak before it has been spoken to.
	c.announcing = !c.peer.Extended() || !qp.Info().PeerMaySendFirst
	c.start()
	return c, nil
}

// Accept answers req, whose private data is peer. It ends req either way.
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
	hello.version, hello.Probe = peer.version, peer.Probe
	if err := req.Accept(ctx, params(&hello)); err != nil {
		c.Abort()
		return nil, verbs.AtStage(verbs.StageAccept, err)
	}
	c.peer = peer
	c.start()
	return c, nil
}

func newConn(qp verbs.QP, cfg *Config) *Conn {
	c := &Conn{qp: qp, timeout: cfg.Timeout(), account: newAccount(qp), pardon: Pardon{spent: cfg.NoPardon}}
	c.diverter, _ = qp.(verbs.DirectPlacer)
	c.driver.Init(qp, (*handler)(c))
	return c
}

// prepare gives c its memory and posts its receives.
func (c *Conn) prepare(cfg *Config) (Hello, error) {
	caps := c.qp.Caps()
	if depth := min(caps.SendDepth, caps.RecvDepth); depth < minQueueDepth {
		return Hello{}, verbs.AtStage(verbs.StageQP,
			fmt.Errorf("the device's queues hold %d requests, and a stream needs %d", depth, minQueueDepth))
	}
	err := cfg.Trace.Run(verbs.StageMemory, func() error { return c.allocate(caps, cmp.Or(cfg.MaxWindow, DefaultMaxWindow)) })
	if err != nil {
		return Hello{}, err
	}
	if err := c.receives.repost(c.qp); err != nil {
		return Hello{}, verbs.AtStage(verbs.StageQP, err)
	}
	c.granted = c.receives.limit()
	table := c.window.base.region
	return Hello{
		dscp:      cfg.Class.DSCP(),
		Extension: cfg.Extension,
		credits:   c.granted,
		table:     remoteBuffer{addr: table.Addr, key: table.RemoteKey, len: tableSlots},
		first:     c.window.announce(),
	}, nil
}

// allocate registers all that the stream cannot do without, so that it carries
// on when the process later runs out of lockable memory.
func (c *Conn) allocate(caps verbs.Caps, maxWindow int) error {
	depth := 1 << (bits.Len(uint(min(caps.SendDepth, queueDepth))) - 1)
	c.sends = sendQueue{depth: depth, maxInline: caps.MaxInline, immediate: caps.Immediate}
	c.receives.depth = min(caps.RecvDepth, queueDepth)
	if c.direct = sendsDirectly(caps); caps.Offloaded {
		c.maxAtOnce = caps.MaxInline
	}

	stageLen, cellsLen, wordsLen := baseStage, depth*slotLen, c.receives.depth*wordLen
	if caps.Immediate {
		wordsLen = 0
	}
	if c.direct {
		// Everything is inline, so a cell is free again after one batch.
		stageLen, cellsLen = 0, maxControlBatch*slotLen
	}
	local, err := c.register(caps, maxWindow, stageLen+cellsLen+wordsLen)
	if err != nil {
		return err
	}
	cut := func(n int) verbs.Segment {
		seg := verbs.Segment{Buf: local.Buf[:n:n], Key: local.Key}
		local.Buf = local.Buf[n:]
		return seg
	}
	c.stage = stage{account: &c.account, max: maxWindow, base: cut(stageLen)}
	c.sends.cells, c.receives.words = cut(cellsLen), cut(wordsLen)
	c.stage.shrink(&c.sends)
	if c.direct {
		c.sends.byteLimit = max(maxWindow, absorb)
	}
	return nil
}

// register makes the base window, and returns n more bytes for this end's own use.
// They share the window's registration, since a second would cost as much again.
// The peer can then reach them, but they hold only what it sends or is sent.
func (c *Conn) register(caps verbs.Caps, maxWindow, n int) (verbs.Segment, error) {
	access, size := verbs.RemoteWrite, baseWindow
	if caps.Quirks.EarlyCompletion {
		access |= verbs.RemoteRead // for an iWARP peer's proofs
	}
	if !caps.Unregistered {
		size += n
	}
	region, err := c.account.domain.Alloc(size, access)
	if err != nil {
		return verbs.Segment{}, err
	}
	window := *region
	window.Buf = region.Buf[:baseWindow]
	if c.window.init(&c.account, &window, maxWindow); caps.Unregistered {
		return verbs.Segment{Buf: make([]byte, n)}, nil
	}
	return region.Segment(baseWindow, n), nil
}

func sendsDirectly(caps verbs.Caps) bool { return caps.Unregistered && caps.MaxInline >= baseStage }

// start begins the stream, once the handshake has given it its peer.
func (c *Conn) start() {
	c.driver.Lock()
	defer c.driver.Unlock()
	if !c.peer.Extended() {
		c.spare = min(spareCredits, c.peer.credits/2)
	} else if prover, ok := c.qp.(verbs.Prover); ok && c.qp.Caps().Quirks.EarlyCompletion {
		prover.ProveWith(c.window.base.region.Segment(sinkAt, 1), c.peer.table.addr, c.peer.table.key)
	}
	c.limit = c.peer.credits - c.spare
	c.targets = append(make([]remoteBuffer, 0, tableSlots), c.peer.first)
	c.window.slots = int(min(c.peer.table.len, tableSlots))
	// The handshake's buffers stand for slot 0 of each table.
	c.slot, c.peerSlot = 1, 1%c.peer.table.len
	c.update()
	c.driver.SetLazyPolling(true)
	c.driver.Start()
}

// Commit tells the peer that this racing attempt is the one to keep.
func (c *Conn) Commit() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.peer.Extended() {
		c.controls.add(controlCommit)
		c.update()
	}
	return c.err
}

// AwaitCommit waits until the peer commits a racing attempt, for at most the
// failure timeout.
func (c *Conn) AwaitCommit(ctx context.Context) error {
	defer context.AfterFunc(ctx, c.Abort)()
	c.driver.Lock()
	defer c.driver.Unlock()
	var limit progress.Deadline
	limit.Set(&c.driver, time.Now().Add(c.timeout))
	defer limit.Set(&c.driver, time.Time{})
	for !c.committed {
		switch {
		case c.err != nil:
			return fmt.Errorf("the dialer dropped this attempt: %w", c.err)
		case c.peerDone || limit.Expired():
			return fmt.Errorf("%w: the dialer did not confirm this attempt", verbs.ErrPeerLost)
		}
		c.driver.Wait()
	}
	return nil
}
