package transfer

import (
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
)

// A Ticket gives its holder the use of a lease. It says where the owner is, and has a secret of 128
// bits, so it has to be kept as a password is. Tickets are comparable.
type Ticket struct{ engine transfer.Ticket }

// ParseTicket reads the text of a ticket. Its errors match [os.ErrInvalid].
func ParseTicket(text string) (Ticket, error) {
	t, err := transfer.ParseTicket(text)
	return Ticket{t}, err
}

// String returns the ticket's text: at most 256 letters, digits, dots, hyphens and underscores.
func (t Ticket) String() string { return t.engine.String() }

// MarshalText returns the ticket's text.
func (t Ticket) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText is like [ParseTicket], but takes empty text for the zero Ticket.
func (t *Ticket) UnmarshalText(text []byte) (err error) {
	*t = Ticket{}
	if len(text) > 0 {
		*t, err = ParseTicket(string(text))
	}
	return err
}

// Len returns the size of the lease, which is the sum of its ranges' lengths.
func (t Ticket) Len() int { return t.engine.Size }

// Rights returns what the lease allows.
func (t Ticket) Rights() conn.Rights { return rightsByAccess[t.engine.Rights] }

// Addr returns the first of the owner's addresses, a [*net.TCPAddr]. It is nil for the zero Ticket.
func (t Ticket) Addr() net.Addr {
	addrs := t.engine.Target.Addrs()
	if len(addrs) == 0 {
		return nil
	}
	return net.TCPAddrFromAddrPort(addrs[0])
}
