package probe

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"net/netip"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	firstVersion = 1
	// describingVersion adds opDescribe.
	describingVersion = 2
	newestVersion     = describingVersion

	greetingLen = 12
	messageLen  = 8

	// MaxAddresses is the most addresses in a greeting.
	MaxAddresses = 64
	// MaxComponents is the most components of one address.
	MaxComponents = 64
)

// The operations that a prober asks for.
const (
	opEcho     = 1
	opUpload   = 2
	opDownload = 3
	opDescribe = 4
)

// The answers to a request.
const (
	statusOK      = 0
	statusRefused = 1
)

// tag distinguishes a probe from an endpoint's private data, which may hold
// anything. The token in a probe's handshake is tag, followed by one byte for the
// newest version that the prober speaks.
const tag = "rdmaconn probe "

func extension() stream.Extension {
	return stream.Extension{Token: [16]byte(append([]byte(tag), newestVersion))}
}

// Recognize returns the handshake in a request's private data, if it is a probe's.
func Recognize(privateData []byte) (stream.Hello, bool) {
	if !bytes.Contains(privateData, []byte(tag)) {
		return stream.Hello{}, false
	}
	hello, err := stream.ParseHello(privateData)
	if err != nil || !hello.Probe || hello.Extension.Kind != 0 {
		return hello, false
	}
	token := hello.Extension.Token
	return hello, string(token[:len(tag)]) == tag && token[len(tag)] >= firstVersion
}

// commonVersion returns the newest version that both this end and a prober speak.
func commonVersion(hello stream.Hello) uint8 {
	return min(hello.Extension.Token[len(tag)], newestVersion)
}

// networks are in the order of their bits in an encoded address.
var networks = [...]string{"ib", "roce", "iwarp"}

// A Greeting is what a listener says first.
type Greeting struct {
	// Listener identifies the listener on all of its addresses. It is random, and
	// never zero.
	Listener  uint64
	Addresses []Address

	version uint8
}

// An Address is one that a listener serves, on the port that was probed.
type Address struct {
	Addr netip.Addr
	// Networks are those on which it is served.
	Networks []string
	// Rate is the link's speed, or zero.
	Rate qos.Rate
	// Components are what the address depends on. The prober sees them with the
	// side qos.Remote.
	Components []qos.Component
}

// marshal encodes g, and leaves out the addresses that do not fit.
func (g *Greeting) marshal() []byte {
	b := binary.BigEndian.AppendUint64([]byte{g.version, 0, 0, 0}, g.Listener)
	var count byte
	for _, a := range g.Addresses {
		grown := a.append(b)
		if len(grown)-greetingLen <= math.MaxUint16 && count < MaxAddresses {
			b = grown
			count++
		}
	}
	b[1] = count
	binary.BigEndian.PutUint16(b[2:], uint16(len(b)-greetingLen))
	return b
}

// sendable returns all of components or none, because a partial list would make a path
// look independent of others.
func sendable(components []qos.Component) []qos.Component {
	anyMalformed := slices.ContainsFunc(components, func(c qos.Component) bool { return !wellFormed(c) })
	if len(components) > MaxComponents || anyMalformed {
		return nil
	}
	return components
}

// append encodes a at the end of b.
func (a *Address) append(b []byte) []byte {
	components := sendable(a.Components)
	var served byte
	for bit, name := range networks {
		if slices.Contains(a.Networks, name) {
			served |= 1 << bit
		}
	}
	ip := a.Addr.As16()
	b = append(b, ip[:]...)
	b = binary.BigEndian.AppendUint64(b, uint64(max(a.Rate, 0)))
	return appendComponents(append(b, served, byte(len(components))), components)
}

func appendComponents(b []byte, components []qos.Component) []byte {
	for _, c := range components {
		var labelled byte
		if c.Source == qos.Configured {
			labelled = 1
		}
		b = append(b, labelled, byte(len(c.Kind)), byte(len(c.Name)))
		b = append(b, c.Kind...)
		b = append(b, c.Name...)
	}
	return b
}

// wellFormed reports whether c is of one kind and is safe to print.
func wellFormed(c qos.Component) bool {
	if c.Kind.Validate() != nil || !slices.Equal(c.Kind.Kinds(), []qos.Domains{c.Kind}) {
		return false
	}
	if c.Name == "" || len(c.Name) > math.MaxUint8 || !utf8.ValidString(c.Name) {
		return false
	}
	return !strings.ContainsFunc(c.Name, func(r rune) bool { return !unicode.IsPrint(r) })
}

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: the listener's answer to a probe "+format, append([]any{verbs.ErrProtocol}, args...)...)
}

func readGreeting(r io.Reader) (Greeting, error) {
	var header [greetingLen]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return Greeting{}, err
	}
	g := Greeting{Listener: binary.BigEndian.Uint64(header[4:]), version: header[0]}
	count := int(header[1])
	switch {
	case g.version < firstVersion || g.version > newestVersion:
		return Greeting{}, malformed("has version %d, not %d to %d", g.version, firstVersion, newestVersion)
	case g.Listener == 0:
		return Greeting{}, malformed("names no listener")
	case count > MaxAddresses:
		return Greeting{}, malformed("has %d addresses, over the limit of %d", count, MaxAddresses)
	}
	body := cursor{rest: make([]byte, binary.BigEndian.Uint16(header[2:]))}
	if _, err := io.ReadFull(r, body.rest); err != nil {
		return Greeting{}, err
	}
	for range count {
		a, err := body.address()
		if err != nil {
			return Greeting{}, err
		}
		g.Addresses = append(g.Addresses, a)
	}
	return g, nil
}

// A cursor reads the body of a greeting, a sighting or a description.
// Past its end it gives zeros, and sets short.
type cursor struct {
	rest  []byte
	short bool
}

func (c *cursor) take(n int) []byte {
	if n > len(c.rest) {
		c.short = true
		return make([]byte, n)
	}
	taken := c.rest[:n]
	c.rest = c.rest[n:]
	return taken
}

func (c *cursor) address() (Address, error) {
	var a Address
	a.Addr = netip.AddrFrom16([16]byte(c.take(16))).Unmap()
	a.Rate = qos.Rate(binary.BigEndian.Uint64(c.take(8)))
	served := c.take(1)[0]
	count := int(c.take(1)[0])
	for bit, name := range networks {
		if served>>bit&1 != 0 {
			a.Networks = append(a.Networks, name)
		}
	}
	if a.Rate < 0 {
		return a, malformed("has a figure out of range")
	}
	var err error
	a.Components, err = c.components(count)
	return a, err
}

func (c *cursor) components(count int) ([]qos.Component, error) {
	if count > MaxComponents {
		return nil, malformed("has a figure out of range")
	}
	var components []qos.Component
	for range count {
		head := c.take(3)
		kind := c.take(int(head[1]))
		name := c.take(int(head[2]))
		part := qos.Component{Kind: qos.Domains(kind), Name: string(name), Side: qos.Remote, Source: qos.Reported}
		if head[0]&1 != 0 {
			part.Source = qos.Configured
		}
		if !c.short && !wellFormed(part) {
			return nil, malformed("has a component that is not plain text")
		}
		components = append(components, part)
	}
	if c.short {
		return nil, malformed("is cut short")
	}
	return components, nil
}

// Offered reports whether a listener that was reached at one address may
// advertise the other. Both ends check this, since neither trusts the other.
func Offered(reached, other netip.Addr) bool {
	if reached.IsLoopback() {
		return other.IsLoopback()
	}
	return other.IsGlobalUnicast()
}

// A message is a request, or the answer that repeats it with a status.
type message struct {
	op, status uint8
	// n is the number of bytes to move, or for an echo any number.
	n uint32
}

func (m message) marshal() []byte {
	return binary.BigEndian.AppendUint32([]byte{m.op, m.status, 0, 0}, m.n)
}

func (m message) write(w io.Writer) error {
	_, err := w.Write(m.marshal())
	return err
}

func readMessage(r io.Reader) (message, error) {
	var b [messageLen]byte
	_, err := io.ReadFull(r, b[:])
	return message{op: b[0], status: b[1], n: binary.BigEndian.Uint32(b[4:])}, err
}

// chunk is the size of the reads and writes of a transfer.
const chunk = 256 << 10

// transfer calls move, which is a Read or a Write, until it has moved n bytes. What
// it writes is zeros.
func transfer(n uint32, move func([]byte) (int, error)) error {
	buf := make([]byte, min(n, chunk))
	for n > 0 {
		moved, err := move(buf[:min(n, chunk)])
		if err != nil {
			return err
		}
		n -= uint32(moved)
	}
	return nil
}
