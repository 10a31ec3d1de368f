//go:build linux

package shm_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestMain(m *testing.M) { conntest.Main(m) }

func TestStreams(t *testing.T) {
	for _, networks := range [][2]string{{"rdma", "rdma"}, {"shm", "shm"}} {
		t.Run(networks[0], func(t *testing.T) {
			conntest.Run(t, func(t *testing.T) conntest.Setup {
				s := conntest.Setup{Network: networks[0], Address: "127.0.0.1:0"}
				client, _ := s.Pair(t)
				require.Equal(t, "shm", client.Info().Network)
				return s
			})
		})
	}
}
