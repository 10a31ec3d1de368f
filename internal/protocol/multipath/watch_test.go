package multipath_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestLinkDownActsAtOnce(t *testing.T) {
	for name, down := range map[string]func(*rig){
		"dialer's link":     func(r *rig) { r.rail(0).Down() },
		"listener's link":   func(r *rig) { r.b.Port(0).Link().Down() },
		"dialer's device":   func(r *rig) { r.a.Port(0).Device().Remove() },
		"listener's device": func(r *rig) { r.b.Port(0).Device().Remove() },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, standby, func(t *testing.T, r *rig) {
				client, _ := r.echoPair(t)
				down(r)
				require.Less(t, exchange(t, client), 8*time.Millisecond)
			})
		})
	}
}
