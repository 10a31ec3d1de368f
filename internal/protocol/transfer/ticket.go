package transfer

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"math"
	"net/netip"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	ticketTag    = "rdmaconn"
	ticketPrefix = ticketTag + "1."
	// maxTicketAddrs bounds the addresses in a ticket. A probe of any of them finds the rest.
	maxTicketAddrs = 8
	// A ticket has a fixed part, then the port and the addresses, and then a checksum.
	ticketFixedLen = 8 + len(secret{}) + 1 + 8
	maxTicketText  = 256
)

var ticketEncoding = base64.RawURLEncoding.Strict()

// A secret is a random number that cannot be guessed.
type secret [16]byte

// A Target says which node an owner is, and where to find it.
type Target struct {
	// Node is the Listener of the paths that lead to it.
	Node uint64
	// where has the port, and then each address after its length. A string keeps Target comparable.
	where string
}

// NewTarget returns a target with the first few of addrs.
func NewTarget(node uint64, port uint16, addrs []netip.Addr) Target {
	b := binary.BigEndian.AppendUint16(nil, port)
	for _, addr := range addrs[:min(len(addrs), maxTicketAddrs)] {
		raw := addr.AsSlice()
		b = append(append(b, byte(len(raw))), raw...)
	}
	return Target{Node: node, where: string(b)}
}

// Addrs returns the target's addresses, or nil if it has none or they are malformed.
func (t Target) Addrs() (addrs []netip.AddrPort) {
	b := []byte(t.where)
	if len(b) < 2 {
		return nil
	}
	port := binary.BigEndian.Uint16(b)
	b = b[2:]
	for len(b) > 0 {
		end := 1 + int(b[0])
		addr, ok := netip.AddrFromSlice(b[1:min(end, len(b))])
		if !ok || end > len(b) || len(addrs) == maxTicketAddrs {
			return nil
		}
		addrs = append(addrs, netip.AddrPortFrom(addr, port))
		b = b[end:]
	}
	return addrs
}

// A Ticket names a lease. Its rights and its size only spare the initiator a round trip: the
// owner says what they really are.
type Ticket struct {
	Target Target
	Rights verbs.Access
	Size   int
	secret secret
}

// String returns the text of t, which is empty for the zero Ticket.
func (t Ticket) String() string {
	if t == (Ticket{}) {
		return ""
	}
	b := binary.BigEndian.AppendUint64(nil, t.Target.Node)
	b = append(append(b, t.secret[:]...), encodeRights(t.Rights))
	b = binary.BigEndian.AppendUint64(b, uint64(t.Size))
	b = append(b, t.Target.where...)
	b = binary.BigEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
	return ticketPrefix + ticketEncoding.EncodeToString(b)
}

// ParseTicket reads what String returns. Its errors do not repeat the text, which is a secret.
func ParseTicket(text string) (Ticket, error) {
	text = strings.TrimSpace(text)
	encoded, isCurrent := strings.CutPrefix(text, ticketPrefix)
	switch {
	case !strings.HasPrefix(text, ticketTag):
		return Ticket{}, invalid("a ticket begins with %q", ticketPrefix)
	case !isCurrent:
		return Ticket{}, invalid("the ticket is not of version 1, and may be from a later release")
	case len(text) > maxTicketText:
		return Ticket{}, invalid("a ticket has at most %d characters", maxTicketText)
	}
	damaged := invalid("the ticket has been damaged or cut short")
	b, err := ticketEncoding.DecodeString(encoded)
	end := len(b) - crc32.Size
	if err != nil || end < ticketFixedLen || binary.BigEndian.Uint32(b[end:]) != crc32.ChecksumIEEE(b[:end]) {
		return Ticket{}, damaged
	}
	t := Ticket{Target: Target{Node: binary.BigEndian.Uint64(b), where: string(b[ticketFixedLen:end])}}
	b = b[8:]
	t.secret, b = secret(b), b[len(t.secret):]
	t.Rights = decodeRights(b[0])
	size := binary.BigEndian.Uint64(b[1:])
	if t.Rights == 0 || size > math.MaxInt || t.Target.Addrs() == nil {
		return Ticket{}, damaged
	}
	t.Size = int(size)
	return t, nil
}
