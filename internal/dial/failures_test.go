package dial_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestDialStaggersAndRemembers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs, connects, connects)
		requireDial := func(winner int, took time.Duration, remembered bool) {
			t.Helper()
			r := d.race(t.Context())
			require.Equal(t, winner, r.winner)
			require.Equal(t, took, r.took)
			require.Equal(t, remembered, r.Remembered)
		}
		requireDial(1, 250*ms, false)
		time.Sleep(time.Minute - time.Nanosecond)
		requireDial(1, 0, true)
		require.Len(t, d.fakes[0].tried(), 1)

		// Using a winner does not extend its minute, so the first choice is tried again.
		time.Sleep(time.Nanosecond)
		requireDial(1, 250*ms, false)

		// A winner that loses goes last too.
		d.fakes[1].set(hangs)
		requireDial(2, 250*ms, true)
		requireDial(2, 0, true)
	})
}

func TestAWinnerIsRememberedForItsAddressOnly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs, connects)
		require.Equal(t, 1, d.race(t.Context()).winner)
		d.Address = "10.1.0.3:7471"
		assert.Equal(t, 250*ms, d.race(t.Context()).took)
	})
}

func TestWinnersThatAreNotRemembered(t *testing.T) {
	for name, prepare := range map[string]func(*fakeDial){
		"the others had no device": func(d *fakeDial) { d.fakes[0].set(fails(verbs.ErrNoDevice)) },
		"ForgetWinner":             func(d *fakeDial) { d.ForgetWinner = true },
		"Paths chose the order": func(d *fakeDial) {
			answerWith(&d.Config, planOf(d.fakes[0].path("a"), d.fakes[1].path("b")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := newFakeDial(fails(verbs.ErrUnreachable), connects)
			plain := d.Config
			prepare(d)
			require.Equal(t, 1, d.inTurn(t.Context()).winner)

			d.Config = plain
			d.fakes[0].set(connects)
			assert.Equal(t, 0, d.inTurn(t.Context()).winner)
		})
	}
}
