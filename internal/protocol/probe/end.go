package probe

import (
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The limits on a description and a sighting.
const (
	maxLinkAddr   = 32
	maxSubnets    = 64
	maxSighting   = 2 + maxLinkAddr + 5*maxSubnets
	maxLimits     = 2 * MaxComponents
	maxFixes      = 255
	maxInterface  = 15
	inboundFlag   = 0x01
	ipv4PrefixLen = 32
)

// A Description is what a listener says of its end of the path that a probe has taken.
// The prober sees the components with the side qos.Remote, and the limits from its own
// point of view: Return is set for what the listener sends.
type Description struct {
	verbs.End
	// Seen is what the listener knows of the prober.
	Seen verbs.Sighting
}

// A Describer describes the listener's end of one probe, given what the prober has seen
// of the listener. It returns false if it will not or cannot.
type Describer func(seen verbs.Sighting) (Description, bool)

// Describe asks the listener for its end of the probe's path. It returns false if the
// listener is too old for that, or does not say.
func (c *Client) Describe(seen verbs.Sighting) (Description, bool, error) {
	if c.version < describingVersion {
		return Description{}, false, nil
	}
	body := appendSighting(nil, seen)
	request := message{op: opDescribe, n: uint32(len(body))}
	if _, err := c.conn.Write(append(request.marshal(), body...)); err != nil {
		return Description{}, false, failedAfterHandshake(err)
	}
	err := c.readAnswer(request)
	if errors.Is(err, ErrRefused) {
		return Description{}, false, nil
	}
	if err != nil {
		return Description{}, false, err
	}
	d, err := readDescription(c.conn)
	if err != nil {
		return Description{}, false, failedAfterHandshake(err)
	}
	return d, true, nil
}

// serveDescribe reads the rest of the request m, and answers it. describe may be nil.
func serveDescribe(c io.ReadWriter, m message, describe Describer) error {
	if m.n > maxSighting {
		return verbs.ErrProtocol
	}
	body := cursor{rest: make([]byte, m.n)}
	if _, err := io.ReadFull(c, body.rest); err != nil {
		return err
	}
	seen, valid := body.sighting()
	m.status = statusRefused
	var description []byte
	if valid && describe != nil {
		if d, ok := describe(seen); ok {
			m.status, description = statusOK, d.marshal()
		}
	}
	_, err := c.Write(append(m.marshal(), description...))
	return err
}

// appendCounted appends the length of field in one byte, and then field.
func appendCounted(b, field []byte) []byte { return append(append(b, byte(len(field))), field...) }

func (c *cursor) byte() byte      { return c.take(1)[0] }
func (c *cursor) counted() []byte { return c.take(int(c.byte())) }

func appendSighting(b []byte, s verbs.Sighting) []byte {
	b = appendCounted(b, s.LinkAddr[:min(len(s.LinkAddr), maxLinkAddr)])
	subnets := s.Subnets[:min(len(s.Subnets), maxSubnets)]
	b = append(b, byte(len(subnets)))
	for _, p := range subnets {
		b = append(b, p.Addr().AsSlice()...)
		b = append(b, byte(p.Bits()))
	}
	return b
}

func (c *cursor) sighting() (s verbs.Sighting, valid bool) {
	if linkAddr := c.counted(); len(linkAddr) > 0 {
		s.LinkAddr = linkAddr
	}
	for range c.byte() {
		addr := netip.AddrFrom4([4]byte(c.take(4)))
		bits := int(c.byte())
		if bits > ipv4PrefixLen {
			return s, false
		}
		s.Subnets = append(s.Subnets, netip.PrefixFrom(addr, bits))
	}
	return s, !c.short && len(s.LinkAddr) <= maxLinkAddr && len(s.Subnets) <= maxSubnets
}

// marshal encodes the listener's own view of d.
func (d *Description) marshal() []byte {
	b := appendSighting([]byte{0, 0}, d.Seen)
	components := sendable(d.Components)
	b = appendComponents(append(b, byte(len(components))), components)

	countAt := len(b)
	b = append(b, 0)
	for _, l := range d.Limits {
		index := slices.Index(components, l.Component)
		if index < 0 || b[countAt] == maxLimits {
			continue
		}
		var flags byte
		if l.Return {
			flags = inboundFlag
		}
		b = binary.BigEndian.AppendUint64(append(b, flags, byte(index)), uint64(max(l.Rate.Value, 0)))
		b[countAt]++
	}

	fixes := d.Fixes[:min(len(d.Fixes), maxFixes)]
	b = append(b, byte(len(fixes)))
	for _, f := range fixes {
		b = append(b, byte(f.Kind), byte(max(f.Prefix.Bits(), 0)))
		b = binary.BigEndian.AppendUint32(b, f.Table)
		b = appendCounted(b, f.Prefix.Addr().AsSlice())
		b = appendCounted(b, f.Gateway.AsSlice())
		b = appendCounted(b, []byte(f.Interface))
	}
	binary.BigEndian.PutUint16(b, uint16(len(b)-2))
	return b
}

// readDescription decodes a description into the prober's view.
func readDescription(r io.Reader) (Description, error) {
	var d Description
	var length [2]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return d, err
	}
	body := cursor{rest: make([]byte, binary.BigEndian.Uint16(length[:]))}
	if _, err := io.ReadFull(r, body.rest); err != nil {
		return d, err
	}
	var valid bool
	d.Seen, valid = body.sighting()
	if !valid {
		return d, malformed("has a bad link address or subnet")
	}
	var err error
	d.Components, err = body.components(int(body.byte()))
	if err != nil {
		return d, err
	}
	d.Limits, err = body.limits(d.Components)
	if err != nil {
		return d, err
	}
	for range body.byte() {
		f := body.fix()
		if len(f.Interface) > maxInterface {
			return d, malformed("has too long a name for an interface")
		}
		d.Fixes = append(d.Fixes, f)
	}
	if body.short {
		return d, malformed("is cut short")
	}
	return d, nil
}

func (c *cursor) limits(components []qos.Component) ([]provider.Limit, error) {
	var limits []provider.Limit
	for range c.byte() {
		flags, index := c.byte(), int(c.byte())
		rate := qos.Rate(binary.BigEndian.Uint64(c.take(8)))
		if index >= len(components) || rate < 0 || len(limits) == maxLimits {
			return nil, malformed("has a figure out of range")
		}
		l := provider.Limit{Component: components[index], Return: flags&inboundFlag == 0}
		if rate > 0 {
			l.Rate = qos.Figure[qos.Rate]{Value: rate, Source: qos.Reported}
		}
		limits = append(limits, l)
	}
	return limits, nil
}

// fix decodes a fix. An address of a wrong length counts as absent.
func (c *cursor) fix() verbs.Fix {
	f := verbs.Fix{Kind: verbs.FixKind(c.byte())}
	bits := int(c.byte())
	f.Table = binary.BigEndian.Uint32(c.take(4))
	addr, _ := netip.AddrFromSlice(c.counted())
	if p := netip.PrefixFrom(addr, bits); p.IsValid() {
		f.Prefix = p
	}
	f.Gateway, _ = netip.AddrFromSlice(c.counted())
	f.Interface = string(c.counted())
	return f
}
