package conn

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An EndpointConfig holds the settings of one end of an [Endpoint]. The zero value
// works. A device may grant less than is asked: see [Endpoint.Limits].
type EndpointConfig struct {
	// PrivateData is sent to the peer in the handshake. On InfiniBand and RoCE the
	// dialer can send 56 bytes and the acceptor 196. On iWARP and shared memory each can
	// send 251. More than the best provider can send fails the dial with a [SizeError].
	PrivateData []byte

	// InitiatorDepth is how many RDMA Reads this end has in flight at once, and
	// ResponderDepth is how many of the peer's it serves. Each is at most 255. Zero
	// means 16, and a negative number means as few as the device allows.
	InitiatorDepth, ResponderDepth int
	// SendDepth is how many Sends, Writes and Reads the device holds at once. It
	// is at most 65536; zero means 128.
	SendDepth int
	// MaxSegments is how many slices one Work can have before they are copied into
	// one buffer. It is at most 32; zero means 4.
	MaxSegments int

	// ReceiveDepth is how many messages can have arrived and not been received.
	// The protocol must keep the peer from sending more. It is at most 65536; zero
	// means 32.
	ReceiveDepth int
	// ReceiveSize is the size of the largest message; a longer one ends the
	// endpoint with [ErrProtocol]. Zero means 4096, and ReceiveDepth times
	// ReceiveSize is at most 1 GiB. Messages arrive in the endpoint's own buffers,
	// and are copied out of them. On an adapter it keeps ReceiveDepth buffers of
	// this size. In software it holds one only while its message is unread.
	ReceiveSize int
	// DirectReceives avoids those buffers and that copy. Messages then arrive in the
	// buffers of the receives given to [Endpoint.Post], the first of which are posted
	// in Prepare. Such a receive cannot be withdrawn, so [Endpoint.Receive] fails.
	DirectReceives bool

	// Domain, if not nil, is a protection domain to share. Otherwise the endpoint
	// has its own.
	Domain *Domain
	// Prepare, if not nil, is called before the handshake, to register and expose
	// memory and to post receives. Private data that it returns replaces
	// PrivateData. A dial calls it for each attempt, with a new endpoint, and
	// closes the endpoints of attempts that fail. An error that it returns ends the
	// dial, unless it wraps a shortage of the device's, such as [ErrNoMemory].
	Prepare func(*Endpoint) (privateData []byte, err error)
}

// The defaults and limits of an EndpointConfig.
const (
	defaultReadDepth, maxReadDepth       = 16, 255
	defaultSendDepth, maxQueueDepth      = 128, 1 << 16
	defaultSegments, maxSegments         = 4, 32
	defaultReceiveDepth                  = 32
	defaultReceiveSize, maxReceiveMemory = 4096, 1 << 30
	// endpointInline is how many bytes a device is asked to take inline, which
	// means copied into the request, from memory that need not be registered.
	endpointInline = 64
)

// validate reports the settings that are out of range or in conflict.
func (c *EndpointConfig) validate() error {
	err := errors.Join(
		verbs.CheckRange("InitiatorDepth", max(c.InitiatorDepth, 0), 1, maxReadDepth),
		verbs.CheckRange("ResponderDepth", max(c.ResponderDepth, 0), 1, maxReadDepth),
		verbs.CheckRange("SendDepth", c.SendDepth, 1, maxQueueDepth),
		verbs.CheckRange("MaxSegments", c.MaxSegments, 1, maxSegments),
		verbs.CheckRange("ReceiveDepth", c.ReceiveDepth, 1, maxQueueDepth),
	)
	switch {
	case err != nil:
		return err
	case c.Domain != nil && c.Domain.memory == nil:
		return errors.New("EndpointConfig.Domain did not come from OpenDomain or Endpoint.ShareDomain")
	case c.Domain != nil && c.Domain.memory.Closed():
		return fmt.Errorf("EndpointConfig.Domain: %w", net.ErrClosed)
	case c.DirectReceives && c.ReceiveSize != 0:
		return errors.New("ReceiveSize means nothing with DirectReceives")
	}
	maxReceiveSize := maxReceiveMemory / cmp.Or(c.ReceiveDepth, defaultReceiveDepth)
	return verbs.CheckRange("ReceiveSize", c.ReceiveSize, 1, maxReceiveSize)
}

// qpConfig returns the sizes to ask of the queue pair.
func (c *EndpointConfig) qpConfig(o verbs.Options) verbs.QPConfig {
	cfg := verbs.QPConfig{
		Options:     o,
		SendDepth:   cmp.Or(c.SendDepth, defaultSendDepth),
		RecvDepth:   cmp.Or(c.ReceiveDepth, defaultReceiveDepth),
		MaxSegments: cmp.Or(c.MaxSegments, defaultSegments),
		MaxInline:   endpointInline,
	}
	if c.Domain != nil {
		cfg.Domain = c.Domain.memory.Domain().Verbs()
	}
	return cfg
}

// unapplied returns a sentence for each size that the user set and did not get.
func (c *EndpointConfig) unapplied(got EndpointLimits) (sentences []string) {
	for _, s := range []struct {
		name, limitedBy string
		asked, got      int
	}{
		{"InitiatorDepth", "the device and the peer allow", c.InitiatorDepth, got.InitiatorDepth},
		{"ResponderDepth", "the device and the peer allow", c.ResponderDepth, got.ResponderDepth},
		{"SendDepth", "the device allows", c.SendDepth, got.SendDepth},
		{"MaxSegments", "the device allows", c.MaxSegments, got.MaxSegments},
		{"ReceiveDepth", "the device allows", c.ReceiveDepth, got.ReceiveDepth},
	} {
		if s.got < s.asked {
			sentences = append(sentences, fmt.Sprintf("%s: %s %d, not %d", s.name, s.limitedBy, s.got, s.asked))
		}
	}
	return sentences
}

// privateDataName is what a SizeError calls private data.
const privateDataName = "private data"

// newEndpoint returns an endpoint that owns qp. The caller calls prepare, performs
// the handshake and calls start. If any of that fails, it calls Abort.
func newEndpoint(network string, qp verbs.QP, cfg EndpointConfig) *Endpoint {
	e := &Endpoint{network: network, config: cfg}
	engineConfig := endpoint.Config{
		Network:        network,
		DirectReceives: cfg.DirectReceives,
		ContextError:   func(err error) error { return &dial.ContextError{Err: err} },
	}
	if cfg.Domain != nil {
		engineConfig.Domain = cfg.Domain.memory.Domain()
	}
	e.engine = endpoint.New(qp, engineConfig)
	e.record = &record{source: endpointSource{e.engine}}
	e.closeWhenDropped()
	return e
}

// prepare posts the first receives, and returns this end's part of the handshake,
// whose private data may be at most limit bytes long.
func (e *Endpoint) prepare(trace verbs.Trace, limit int) (p verbs.Params, err error) {
	cfg := &e.config
	if !cfg.DirectReceives {
		err = trace.Run(StageMemory, func() error {
			return e.engine.OpenInbox(cmp.Or(cfg.ReceiveSize, defaultReceiveSize))
		})
	}
	if err == nil && cfg.Prepare != nil {
		p.PrivateData, err = cfg.Prepare(e)
	}
	if err != nil {
		return p, err
	}
	if p.PrivateData == nil {
		p.PrivateData = cfg.PrivateData
	}
	p.InitiatorDepth = max(cmp.Or(cfg.InitiatorDepth, defaultReadDepth), 0)
	p.ResponderDepth = max(cmp.Or(cfg.ResponderDepth, defaultReadDepth), 0)
	return p, verbs.CheckSize(privateDataName, len(p.PrivateData), limit)
}

// start allows all kinds of work, once the handshake is over.
func (e *Endpoint) start(o origin, peerData []byte, rate qos.Rate) {
	info, limits := e.engine.Info(), e.Limits()
	// The handshake has settled these, but the engine has them only once it has started.
	limits.InitiatorDepth, limits.ResponderDepth = info.InitiatorDepth, info.ResponderDepth
	o.unapplied = slices.Concat(o.unapplied, e.config.unapplied(limits))
	rec := e.record
	rec.origin, rec.provider = o, info.Path.Provider
	rec.local, rec.remote = tcpAddr(info.Local), tcpAddr(info.Remote)
	e.engine.Start(endpoint.Connection{
		Local:          rec.local,
		Remote:         rec.remote,
		PrivateData:    peerData,
		FailureTimeout: o.options.Timeout(),
		BytesPerSecond: bytesPerSecond(rate),
	})
}
