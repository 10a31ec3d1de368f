// Package shm provides shared memory between two processes of one Linux host. It needs no
// adapter, no cgo and no privilege.
//
// Streams on the network "rdma" use it by themselves when both ends are in one network
// namespace, and the network "shm" insists on it. Programs need this package only to join
// two containers: see [Config.Dir].
package shm

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/shm"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config holds the settings of shared memory. The zero value works.
type Config struct {
	// Dir, if not empty, lets ends in different network namespaces share memory, if both name
	// the same directory and one can reach the other over TCP. A socket is made there for the
	// length of each handshake. It is an absolute path of at most 64 bytes. If all users may
	// write to it, it must have the sticky bit.
	Dir string
}

// New returns the provider for shared memory. If c is not valid, each use of it fails.
func New(c Config) provider.Provider { return shm.New(shm.Config(c)) }
