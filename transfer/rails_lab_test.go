//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// outlive checks that the rounds go on while r is broken, and that r rejoins once it is restored.
func (p labPair) outlive(t *testing.T, r lab.Rail, breakRail func(testing.TB, lab.Rail) (restore func())) {
	t.Helper()
	restore := breakRail(t, r)
	p.await(t, r.Interface()+" is not up", func(now labProgress) bool { return p.rail(now, r).State != transfer.RailUp })
	p.awaitRound(t)
	restore()
	p.awaitCarrying(t, r)
}

// cutEachRail cuts the rails silently, one after another, under load.
func (p labPair) cutEachRail(t *testing.T) {
	guest := p.owner.machine
	if guest == lab.Host {
		guest = p.initiator.machine
	}
	resent := func() (bytes int64) {
		for _, rail := range labGetProgress(t, p.initiator).Rails {
			bytes += rail.Resent
		}
		return bytes
	}
	p.underLoad(t, func() {
		for _, r := range p.rails {
			// A cut between two batches can be noticed before any page is lost, which proves less.
			for cuts, before := 0, resent(); resent() < before+labPageSize; cuts++ {
				require.Less(t, cuts, 30, "no cut of %s has caught a page", r.Interface())
				p.outlive(t, r, guest.Cut)
			}
		}
		t.Logf("%+v", labGetProgress(t, p.initiator))
	})
}

// removeUnderLoad removes one end's device on r, and adds it again. The pools stay as they are.
func (p labPair) removeUnderLoad(t *testing.T, end labProcess, r lab.Rail) {
	p.underLoad(t, func() { p.outlive(t, r, end.machine.RemoveDevice) })
}

// replaceUnusedDevice replaces the owner's only device while a pool is registered on it, and no
// connection could notice.
func (p labPair) replaceUnusedDevice(t *testing.T) {
	guest, r := p.owner.machine, p.rails[0]
	guest.RemoveDevice(t, r)()
	guest.Run(t, "until rdma resource show cm_id link %s/1 state LISTEN | grep -q .; do sleep 0.05; done", r.Device())
	p.underLoad(t, func() { p.awaitRound(t) })
}
