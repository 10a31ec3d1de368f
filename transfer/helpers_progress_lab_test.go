//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// labProgress is how far the initiator is. Its rails are by the owner's address.
type labProgress struct {
	Rounds int
	Rails  map[netip.Addr]labRail
}

type labRail struct {
	State         transfer.RailState
	Err           string `json:",omitempty"`
	Bytes, Resent int64
	Dials         int
}

var labGetProgress = labQuery("progress", func(e *labEnd) labProgress {
	select {
	case err := <-e.rounds.ended:
		e.t.Fatal("the rounds have ended:", err)
	default:
	}
	progress := labProgress{Rounds: int(e.rounds.done.Load()), Rails: map[netip.Addr]labRail{}}
	for _, r := range e.node.Stats().Rails {
		rail := labRail{
			State: r.State,
			Bytes: r.BytesWritten + r.BytesRead, Resent: r.BytesResent, Dials: r.Dials,
		}
		if r.Err != nil {
			rail.Err = r.Err.Error()
		}
		progress.Rails[r.Path.Remote.Addr()] = rail
	}
	return progress
})

// await waits until the initiator's progress is as wanted.
func (p labPair) await(t *testing.T, what string, wanted func(labProgress) bool) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		progress := labGetProgress(t, p.initiator)
		if wanted(progress) {
			return
		}
		require.Less(t, time.Since(start), lab.Patience/4, "waiting until %s: %+v", what, progress)
	}
}

func (p labPair) rail(progress labProgress, r lab.Rail) labRail {
	return progress.Rails[p.owner.machine.Addr(r)]
}

// awaitRound waits for a whole round that begins after the call.
func (p labPair) awaitRound(t *testing.T) {
	t.Helper()
	before := labGetProgress(t, p.initiator)
	p.await(t, "a new round is done", func(now labProgress) bool { return now.Rounds >= before.Rounds+2 })
}

// awaitCarrying waits until r is up and has carried a page more.
func (p labPair) awaitCarrying(t *testing.T, r lab.Rail) {
	t.Helper()
	before := p.rail(labGetProgress(t, p.initiator), r)
	p.await(t, r.Interface()+" carries pages", func(now labProgress) bool {
		rail := p.rail(now, r)
		return rail.State == transfer.RailUp && rail.Bytes >= before.Bytes+labPageSize
	})
}

// underLoad calls during once the rounds use every rail. No round may fail, and the owner must have
// exactly their notices.
func (p labPair) underLoad(t *testing.T, during func()) {
	t.Helper()
	labStartRounds(t, p.initiator, labLendPages(t, p.owner))
	p.await(t, "every rail has carried pages", func(now labProgress) bool {
		isUnused := func(r lab.Rail) bool { return p.rail(now, r).Bytes < labPageSize }
		return !slices.ContainsFunc(p.rails, isUnused)
	})
	during()
	labRevokePages(t, p.owner, labStopRounds(t, p.initiator))
}
