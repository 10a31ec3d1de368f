package rc_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestOurStackKeepsWithinItsGrant(t *testing.T) {
	const grant = 48
	o := defaults()
	o.isOurStack = true
	l, data := newLink(t, o), randomBytes(1<<20)
	l.b.peer.Grant(grant*mtu, false)
	l.a.post(rdma(verbs.OpWrite, data, l.b.expose(make([]byte, len(data)))))
	most := 0
	for l.a.Busy() {
		most = max(most, l.packetsPerRTT())
	}
	require.Equal(t, grant, most)
}
