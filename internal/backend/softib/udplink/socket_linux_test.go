package udplink

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestPortTaken(t *testing.T) {
	p := openPort(t, Network{})
	_, err := Network{}.Open(p.addr)
	for _, kind := range []error{softib.ErrTaken, verbs.ErrNoDevice, syscall.EADDRINUSE} {
		require.ErrorIs(t, err, kind)
	}
	require.ErrorContains(t, err, "UDP port 4791 of "+p.addr.String())
}

func TestFlowLabelsHaveBoundedSockets(t *testing.T) {
	p := openPort(t, Network{})
	for label := range uint32(2 * maxSendSockets) {
		if s, ok := p.socketForLocked(1 + label); ok {
			require.Equal(t, ib.SourcePort(1+label), s.port)
		}
	}
	require.InDelta(t, maxSendSockets, len(p.sendSockets), 1)
}
