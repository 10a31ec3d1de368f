package umad_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
)

var _ sa.Transport = (*umad.Port)(nil)

func TestOpenWithoutADevice(t *testing.T) {
	for _, device := range []string{"", "no-such-device"} {
		_, err := umad.Open(device, 1)
		require.ErrorIs(t, err, umad.ErrUnavailable)
	}
}
