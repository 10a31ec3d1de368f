package upgrade

import (
	"crypto/rand"
	"crypto/subtle"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// MaxOpen bounds a listener's open offers, each of which holds a connection.
const MaxOpen = 16384

// A Table holds a listener's open offers. The zero value is empty.
type Table struct {
	mu   sync.Mutex
	open map[tail]*Entry
}

// An Entry is one offer in a Table.
type Entry struct {
	Token Token
	// Local and Remote are the addresses of the first connection.
	Local, Remote netip.AddrPort

	table     *Table
	multipath bool
	// These are guarded by table.mu.
	claimed, taken bool
}

// Add opens an offer in answer to r, which came from remote to local. It returns nil if
// MaxOpen are open. The caller must call Remove.
func (t *Table) Add(r Request, local, remote netip.AddrPort) *Entry {
	e := &Entry{Local: local, Remote: remote, table: t, multipath: r.Multipath}
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.open) >= MaxOpen {
		return nil
	}
	if t.open == nil {
		t.open = make(map[tail]*Entry)
	}
	for {
		rand.Read(e.Token[:])
		if t.open[e.Token.tail()] == nil {
			t.open[e.Token.tail()] = e
			return e
		}
	}
}

// Claim returns the offer that a dialer's extension claims. Its only error is
// stream.ErrToken. The offer stays open, because the dialer may race several claims.
func (t *Table) Claim(claim stream.Extension) (*Entry, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.open[Token(claim.Token).tail()]
	if e == nil || e.taken {
		return nil, stream.ErrToken
	}
	whole := subtle.ConstantTimeCompare(e.Token[:], claim.Token[:]) == 1
	if !whole && (claim.Kind == kind || !e.multipath) {
		return nil, stream.ErrToken
	}
	e.claimed = true
	return e, nil
}

// Take uses up the token, for the connection that the dialer has committed. It reports
// false if another connection has used it.
func (e *Entry) Take() bool {
	e.table.mu.Lock()
	defer e.table.mu.Unlock()
	first := !e.taken
	e.taken = true
	return first
}

// Remove closes the offer to further claims, and reports whether it has had any. Those can
// still take it, since the end of the first connection may overtake a claim's commit.
func (e *Entry) Remove() (claimed bool) {
	e.table.mu.Lock()
	defer e.table.mu.Unlock()
	delete(e.table.open, e.Token.tail())
	return e.claimed
}
