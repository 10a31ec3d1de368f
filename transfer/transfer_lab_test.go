//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// TestLabTransfers runs transfers between two processes on rxe and siw, and breaks things under them.
// The subtests share the processes, which are slow to start in a guest.
func TestLabTransfers(t *testing.T) {
	if labServe(t) {
		return
	}
	initiator, owner := labSpawn(t, lab.Guest(t, 1)), labSpawn(t, lab.Guest(t, 2))
	host := labSpawn(t, lab.Host)
	devices := func(t *testing.T, rails ...lab.Rail) labPair { return labOpen(t, initiator, owner, rails...) }
	mixed := func(t *testing.T) labPair { return devices(t, lab.RXE1, lab.SIW) }
	runLong := func(name string, test func(*testing.T)) {
		if *labWholeSuites {
			t.Run(name, test)
		}
	}

	t.Run("Cuts/rxe", func(t *testing.T) { devices(t, lab.RXE1, lab.RXE2).cutEachRail(t) })
	t.Run("Cuts/mixed", func(t *testing.T) { mixed(t).cutEachRail(t) })
	t.Run("Cuts/SoftwareInitiator", func(t *testing.T) { labOpen(t, host, owner, lab.RXE1, lab.SIW).cutEachRail(t) })
	runLong("Cuts/SoftwareOwner", func(t *testing.T) { labOpen(t, initiator, host, lab.RXE1, lab.SIW).cutEachRail(t) })

	t.Run("RevokeWhileFrozen/rxe", func(t *testing.T) { devices(t, lab.RXE1).revokeWhileFrozen(t) })
	t.Run("RevokeWhileFrozen/siw", func(t *testing.T) { devices(t, lab.SIW).revokeWhileFrozen(t) })

	t.Run("Cancel/rxe", func(t *testing.T) { devices(t, lab.RXE1).cancelAtDistance(t) })
	runLong("Cancel/siw", func(t *testing.T) { devices(t, lab.SIW).cancelAtDistance(t) })
	runLong("CancelBehindSlowRail/rxe", func(t *testing.T) { mixed(t).cancelBehindSlowRail(t, lab.RXE1) })
	t.Run("CancelBehindSlowRail/siw", func(t *testing.T) { mixed(t).cancelBehindSlowRail(t, lab.SIW) })

	t.Run("Removal/rxe/Initiator", func(t *testing.T) { mixed(t).removeUnderLoad(t, initiator, lab.RXE1) })
	runLong("Removal/rxe/Owner", func(t *testing.T) { mixed(t).removeUnderLoad(t, owner, lab.RXE1) })
	runLong("Removal/rxe/Unused", func(t *testing.T) { devices(t, lab.RXE1).replaceUnusedDevice(t) })
	runLong("Removal/siw/Initiator", func(t *testing.T) { mixed(t).removeUnderLoad(t, initiator, lab.SIW) })
	runLong("Removal/siw/Owner", func(t *testing.T) { mixed(t).removeUnderLoad(t, owner, lab.SIW) })
	runLong("Removal/siw/Unused", func(t *testing.T) { devices(t, lab.SIW).replaceUnusedDevice(t) })

	// The first of these ends the owner that the others have shared.
	t.Run("KilledOwner/mixed", func(t *testing.T) { mixed(t).killOwner(t) })
	newOwner := func(t *testing.T, r lab.Rail) labPair { return labOpen(t, initiator, labSpawn(t, owner.machine), r) }
	runLong("KilledOwner/rxe", func(t *testing.T) { newOwner(t, lab.RXE1).killOwner(t) })
	runLong("KilledOwner/siw", func(t *testing.T) { newOwner(t, lab.SIW).killOwner(t) })
}
