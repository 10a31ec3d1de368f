package progress

import (
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTurnsComeInOrderAroundThoseWhoGaveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			d     Driver
			turn  Turn
			order []int
			calls sync.WaitGroup
		)
		d.changed.L = &d.Mutex
		require.NoError(t, d.Enter(&turn))
		queue := func(want error) {
			for i := range 5 {
				calls.Go(func() {
					d.Lock()
					defer d.Unlock()
					if err := d.Enter(&turn); assert.Equal(t, want, err) && err == nil {
						order = append(order, i)
						d.Leave(&turn)
					}
				})
				synctest.Wait()
			}
		}
		require.NoError(t, turn.SetDeadline(&d, time.Now().Add(time.Second)))
		queue(os.ErrDeadlineExceeded)
		calls.Wait()
		require.Empty(t, turn.abandoned)

		require.NoError(t, turn.SetDeadline(&d, time.Time{}))
		d.Lock()
		early := turn.next
		turn.next++
		d.Unlock()
		queue(nil)
		d.Lock()
		turn.abandon(early) // with others behind it
		d.Leave(&turn)
		d.Unlock()
		calls.Wait()
		require.Equal(t, []int{0, 1, 2, 3, 4}, order)
		require.False(t, turn.Taken())
	})
}
