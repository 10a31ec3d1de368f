package conn_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/datagram"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
)

// The constants are written out for their readers, and converted by value.
func TestConstantsAgreeWithTheEngines(t *testing.T) {
	for own, theirs := range map[conn.PathState]multipath.State{
		conn.PathActive: multipath.Active, conn.PathStandby: multipath.Standby, conn.PathRecovering: multipath.Recovering,
		conn.PathSuspect: multipath.Suspect, conn.PathDown: multipath.Down,
	} {
		assert.EqualValues(t, theirs, own)
	}
	for own, theirs := range map[conn.PeerEventKind]datagram.EventKind{
		conn.PeerChanged: datagram.Changed, conn.PeerLost: datagram.Lost, conn.PeerReturned: datagram.Returned,
		conn.PeerEvicted: datagram.Evicted, conn.PeerShortage: datagram.Shortage, conn.PeerModeChanged: datagram.ModeChanged,
	} {
		assert.EqualValues(t, theirs, own)
	}
	for own, theirs := range map[conn.ConnectPolicy]datagram.Policy{
		conn.NeverConnect: datagram.NeverConnect, conn.ConnectOrFail: datagram.Fail,
		conn.FallBackAndStay: datagram.Stay, conn.FallBackAndRecover: datagram.Recover,
	} {
		assert.EqualValues(t, theirs, own)
	}
}
