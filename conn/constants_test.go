package conn_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
)

// Package conn spells out its constants so that its documentation shows them. It
// converts them to the internal ones by value, so the two must agree.
func TestConstantsAgreeWithTheEngines(t *testing.T) {
	for public, internal := range map[conn.PathState]multipath.State{
		conn.PathActive: multipath.Active, conn.PathStandby: multipath.Standby, conn.PathRecovering: multipath.Recovering,
		conn.PathSuspect: multipath.Suspect, conn.PathDown: multipath.Down,
	} {
		assert.EqualValues(t, internal, public)
	}
	for public, internal := range map[conn.PeerEventKind]datagram.EventKind{
		conn.PeerChanged: datagram.Changed, conn.PeerLost: datagram.Lost, conn.PeerReturned: datagram.Returned,
		conn.PeerEvicted: datagram.Evicted, conn.PeerShortage: datagram.Shortage, conn.PeerModeChanged: datagram.ModeChanged,
	} {
		assert.EqualValues(t, internal, public)
	}
	for public, internal := range map[conn.ConnectPolicy]datagram.Policy{
		conn.NeverConnect: datagram.NeverConnect, conn.ConnectOrFail: datagram.Fail,
		conn.FallBackAndStay: datagram.Stay, conn.FallBackAndRecover: datagram.Recover,
	} {
		assert.EqualValues(t, internal, public)
	}
}
