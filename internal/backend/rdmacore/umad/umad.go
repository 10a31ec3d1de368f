// Package umad exchanges management datagrams (MADs) with a subnet administrator
// (SA) through rdma-core's libibumad, which it loads at run time. The kernel
// reassembles responses that take several packets.
//
// library.go loads libibumad, sysfs.go reads a port's state, and port.go sends and
// receives. Builds that cannot load a library get unsupported.go.
//
// A [Port] has two locks, sendMu and recvMu, which do not nest. openMu serialises
// [Open]. The package starts no goroutine, but a waiting Receive holds a thread.
package umad

import "errors"

// ErrUnavailable is wrapped by every error from [Open].
var ErrUnavailable = errors.New("no access to management datagrams")
