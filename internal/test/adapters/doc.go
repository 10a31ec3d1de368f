// Package adapters runs lab tests under the rules of real adapters' drivers.
//
// The directory layer holds a C library that the binding loads, in lab builds only,
// in front of rdma-core. Under a profile it reports an adapter's identity and limits,
// and does to rxe or siw what that adapter's driver would do. It is an emulation,
// written from the drivers' source, and proves only the rules that are in it.
//
//	func TestLabSomething(t *testing.T) {
//		if !lab.InGuest(t, 1, adapters.Layer(t)) {
//			return
//		}
//		adapters.Each(t, adapters.All, func(t *testing.T, p adapters.Profile) {
//			// Connect through the device on p.Rail.
//		})
//	}
//
// The layer's state belongs to the process, so such tests must not be parallel
// within one guest process.
//
// # Files
//
//   - layer.go compiles and loads the library.
//   - profile.go chooses a profile, and reports the rules that were broken.
//   - calls.go counts, delays, blocks and fails calls.
//   - subnet.go and layer/infiniband*.c are the InfiniBand face, which makes rxe a port
//     of a subnet that OpenSM manages.
//
// Every C file in the directory layer is part of the library:
//
//   - layer.h is what a rule is written with, and calls.h lists the calls.
//   - layer.c passes each call through the rules, and objects.c keeps track of objects.
//   - profiles.c has each adapter's figures.
//   - queues.c and connection_events.c have rules that drivers share, and a file named
//     after a driver has that driver's own.
//   - beneath*.c hide the faults of rxe and siw.
package adapters
