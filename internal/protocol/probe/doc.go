// Package probe measures a path by talking to the listener at its far end, and
// learns which other addresses that listener has. docs/paths.md specifies the
// protocol.
//
// A probe is a stream whose handshake is marked, so that the listener serves it
// itself and the application never sees it. The prober is the end that dials. The
// listener first sends a greeting, which lists its addresses. The prober then sends
// requests: one for a description of the listener's end of the path, echoes to measure
// latency, and uploads and downloads to measure bandwidth. A component is something that
// a path depends on, such as a port or a switch.
//
// wire.go has the encodings, client.go the prober's end, and server.go the listener's.
// end.go has all three for descriptions. together.go measures several probes at once.
//
// Server.mu guards the counts of active probes, and no other lock is taken under
// it. The caller of [Server.Admit] runs each probe. Only [BandwidthTogether] starts
// goroutines, and it waits for them.
package probe
