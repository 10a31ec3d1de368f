package dial

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// winnerLifetime is short, and using a winner does not extend it, so that a
	// better provider that has recovered is soon preferred again.
	winnerLifetime = time.Minute
	maxWinners     = 4096
)

// recentWinners holds the candidates that won after others had been tried before
// them. Trying them first spares later dials the same wait.
var recentWinners = cache.Cache[winnerKey, struct{}]{Limit: maxWinners}

type winnerKey struct {
	provider verbs.Provider
	remote   netip.AddrPort
}

func (c *candidate) key() winnerKey { return winnerKey{c.provider, c.remote} }

// promoteRecentWinner moves the first recent winner among candidates to the front,
// and reports whether that changed the order.
func promoteRecentWinner(candidates []candidate) bool {
	for i, c := range candidates {
		if _, ok := recentWinners.Get(c.key(), winnerLifetime); ok {
			copy(candidates[1:], candidates[:i])
			candidates[0] = c
			return i > 0
		}
	}
	return false
}

// setWinner records that winner connected. It is remembered for later dials if
// this one had to wait for a candidate before it.
func (d *dialer) setWinner(winner *candidate) {
	d.winner = winner
	if d.Paths != nil || d.ForgetWinner {
		return
	}
	waited := false
	for i := 0; &d.candidates[i] != winner; i++ {
		waited = waited || d.candidates[i].wasTried()
	}
	if !waited {
		return
	}
	if d.promoted {
		recentWinners.Delete(d.candidates[0].key()) // the previous winner lost this time
	}
	recentWinners.Put(winner.key(), struct{}{})
}
