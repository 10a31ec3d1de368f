package multipath_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPingFollowsAFailover(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, _ := r.echoPair(t)
		r.rail(0).Cut()
		rtt, err := client.Ping(t.Context())
		require.NoError(t, err)
		require.Less(t, rtt, stallTarget)

		r.rail(1).Cut()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = client.Ping(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}
