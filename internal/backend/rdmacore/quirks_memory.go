package rdmacore

// memoryQuirks are a driver's oddities in registering memory.
type memoryQuirks struct {
	// readSinkNeedsRemoteWrite: iWARP places the answer to a Read as it places a Write.
	// Only siw is content with the right to write locally.
	readSinkNeedsRemoteWrite bool
	// reusesKeys: mlx5 and hns give a new region the key of one that has just been
	// freed, unchanged. See unusedAddress.
	reusesKeys bool
	// hasWindows: mlx5 and rxe bind a memory window of type 1 without sending a packet, and
	// check its own rights in place of its region's. Other drivers' windows are not relied on.
	hasWindows bool
	// maxRegionPages, unless it is zero, is the most pages in a region, where the device
	// reports no such limit. rxe lists them in one allocation of the kernel's.
	maxRegionPages int
}

func memoryQuirksOf(iwarp bool, d driver) memoryQuirks {
	q := memoryQuirks{
		readSinkNeedsRemoteWrite: iwarp && d != driverSIW,
		reusesKeys:               d == driverMLX5 || d == driverHNS,
		hasWindows:               d == driverMLX5 || d == driverRXE,
	}
	if d == driverRXE {
		q.maxRegionPages = 1 << 18
	}
	return q
}
