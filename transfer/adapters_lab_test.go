//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

var labUseProfile = labCall("use profile", func(e *labEnd, p adapters.Profile) (_ labNone) {
	adapters.Use(e.t, p)
	return
})

var labBrokenRules = labQuery("broken rules", func(e *labEnd) []string { return adapters.Broken(e.t) })

// labSubnetVariable is set in a process that has to join the emulated InfiniBand subnet.
const labSubnetVariable = "ON_SUBNET"

// TestLabAdapters writes, reads and revokes with both ends under each adapter's profile. It cuts each
// rail under one profile of RoCE and one of iWARP, or under all with -whole-suites.
func TestLabAdapters(t *testing.T) {
	if os.Getenv(labSubnetVariable) != "" {
		adapters.StartSubnet(t)
	}
	if labServe(t) {
		return
	}
	layer := adapters.Layer(t)
	initiator, owner := labSpawn(t, lab.Guest(t, 1), layer), labSpawn(t, lab.Guest(t, 2), layer)

	eachProfile := func(t *testing.T, profiles ...adapters.Profile) {
		for i, profile := range profiles {
			t.Run(profile.Name, func(t *testing.T) {
				if i > 0 && !*labWholeSuites {
					labOpenUnder(t, profile, initiator, owner, profile.Rail).revokeUnderLoad(t)
					return
				}
				p := labOpenUnder(t, profile, initiator, owner, profile.Rail, lab.RXE2)
				p.cutEachRail(t)
				p.revokeInMidWrite(t)
			})
		}
	}
	t.Run("roce", func(t *testing.T) {
		eachProfile(t, adapters.MLX5, adapters.MLX5VF, adapters.IRDMA, adapters.BnxtRE, adapters.HFI1, adapters.MANA)
	})
	t.Run("iwarp", func(t *testing.T) {
		labReplaceWithSIW(t, initiator.machine, lab.RXE2)
		labReplaceWithSIW(t, owner.machine, lab.RXE2)
		eachProfile(t, adapters.CXGB4, adapters.IRDMAIWARP)
	})
	if *labWholeSuites {
		t.Run("infiniband", labCheckInfiniBand)
	}
}

// labCheckInfiniBand cuts nothing, since the emulation gives a guest only one port.
func labCheckInfiniBand(t *testing.T) {
	subnet := adapters.StartSubnet(t)
	spawn := func(guest int) labProcess {
		return labSpawn(t, lab.Guest(t, guest), append(subnet.Options(t, guest), lab.Env(labSubnetVariable, 1))...)
	}
	initiator, owner := spawn(1), spawn(2)
	for _, profile := range []adapters.Profile{adapters.MLX5VF, adapters.HFI1} {
		t.Run(profile.Name, func(t *testing.T) {
			labOpenUnder(t, profile, initiator, owner, adapters.SubnetRail).revokeUnderLoad(t)
		})
	}
}

// labOpenUnder is labOpen under a profile. The test fails if either end breaks one of its rules.
func labOpenUnder(t *testing.T, profile adapters.Profile, initiator, owner labProcess, rails ...lab.Rail) labPair {
	for _, end := range []labProcess{initiator, owner} {
		labUseProfile(t, end, profile)
		t.Cleanup(func() { require.Empty(t, labBrokenRules(t, end), "in %v", end.machine) })
	}
	return labOpen(t, initiator, owner, rails...)
}

// labReplaceWithSIW gives a guest a second iWARP device, until the test ends.
func labReplaceWithSIW(t *testing.T, guest lab.Machine, r lab.Rail) {
	guest.RemoveDevice(t, r)
	guest.Run(t, "rdma link add siw%d type siw netdev %s", r, r.Interface())
	t.Cleanup(func() { guest.Run(t, "rdma link delete siw%d", r) })
}
