// Package rdmacore is the back end for InfiniBand, RoCE and iWARP adapters. It
// drives them through librdmacm and libibverbs, which package ffi loads at run
// time. Package sysfs lists the devices.
//
// librdmacm does only the handshakes. This package creates queue pairs on a verbs
// context of its own and moves them through their states itself, so that both
// ends of a connection choose their timers and a device can be closed completely.
//
// The files that call the libraries are built for 64-bit Linux with cgo or the
// tag rdmadevice. Other builds get unsupported.go, and report that they have no
// device.
//
// # Files
//
//   - Ports and paths: provider, ports, portpaths, locate, watch, hotplug, diagnose, release, access.
//   - Open devices: device, device_open, device_events, device_bindings, reader,
//     borrowed, credentials, domain, domain_open, window, memlock.
//   - Connection management: cmid, handshake, resolve, routes, pathrecord, dial,
//     listen, accept, establish, settings, depths, mtu, refusal, localaddr.
//   - Connected queue pairs: qp, creation, limits, queuesize, queuememory, post,
//     sendqueue, poll, cq, teardown, status, failure.
//   - Liveness: watchdog, liveness, transport, proof, delivery.
//   - Datagrams: datagram, datagram_io, sidr, addresshandle.
//   - Workarounds for particular drivers: driver, quirks and quirks_*. No other
//     file asks which driver it has.
//
// # Locks
//
// Each line is an order, with the outermost lock first:
//
//	request.mu, queuePair.mu, pollMu, sendMu, recvMu, causeMu
//	handleCache.createMu, datagramQP.sendMu, recvMu
//	openDevices, device.mu
//	device.cmEventsMu, contextsMu
//	device.cmEventsMu, request.mu
//	device.asyncEventsMu, watcher.mu
//	region.mu, domain.mu
//
// device.mu, domain.mu, listener.mu, handshake.mu, socketDiag.mu, causeMu and staleMu are
// innermost: no other of these locks is taken while one is held. Only functions named
// MayUnlock or AndUnlock release a lock that their caller holds.
// No lock is held while a device opens or closes.
//
// # Goroutines
//
// An open device has three, which read its events (device_events.go), and each
// Watch has one for hotplug messages. A queue pair has none: the goroutine that
// calls Wait polls, and timers run the watchdog. Short-lived goroutines open a
// device, find the port of an address, check that listeners are still on it, tear down
// a failed queue pair, evict the resources of a removed device, resolve a shared
// route, answer or cancel a SIDR request, free the handles of a closed datagram
// queue pair, ask a device how far it has got, and run the waits in quirks_siw*.go.
package rdmacore
