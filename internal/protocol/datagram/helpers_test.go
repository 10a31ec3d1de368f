package datagram

import (
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// A node is a table with one socket, and a goroutine that discards what it receives.
type node struct {
	*Table
	socket  *Socket
	serving sync.WaitGroup
}

func startNode(t *testing.T, h *simfabric.Host, port uint16, policy Policy) *node {
	n := &node{Table: New(Config{
		MaxPeers: 2, Policy: policy, MaxConnections: 2, MaxBackoff: 2 * time.Second, HoldDown: time.Second,
	})}
	var err error
	n.socket, err = n.Bind(h.Providers()[0].(verbs.Provider), netip.AddrPortFrom(h.Port(0).Addr(), port))
	require.NoError(t, err)
	n.serving.Go(func() { _ = n.socket.Serve() })
	n.serving.Go(func() {
		buf := make([]byte, MaxMessage)
		for n.Err() == nil {
			_, _, _ = n.Read(buf)
		}
	})
	return n
}

func (n *node) stop() {
	// Close fails if a fault has lost messages, which these tests allow.
	_ = n.Close(func() {
		n.socket.Close()
		n.serving.Wait()
	})
}

func (n *node) addr() *Addr {
	a := At(n.socket.addr)
	return &a
}
