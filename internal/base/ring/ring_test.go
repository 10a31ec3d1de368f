package ring

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestQueueMatchesASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var q Queue[int]
	var want []int
	for i := range 5000 {
		switch op := random.IntN(6); {
		case op == 0:
			q.Push(i)
			want = append(want, i)
		case op == 1:
			*q.Extend() = i
			want = append(want, i)
		case op == 2:
			q.Grow(random.IntN(40))
		case op == 3:
			q.Shrink()
		case op == 4 && len(want) > 0:
			require.Equal(t, want[0], q.Pop())
			want = want[1:]
		case op == 5 && len(want) > 0:
			q.Discard()
			want = want[1:]
		}
		require.Equal(t, len(want), q.Len())
		for j, v := range want {
			require.Equal(t, v, *q.At(j))
		}
	}
}

func TestPopClearsItsSlotAndDiscardDoesNot(t *testing.T) {
	var q Queue[string]
	q.Push("popped")
	q.Push("discarded")
	q.Pop()
	q.Discard()
	require.Empty(t, *q.Extend())
	require.Equal(t, "discarded", *q.Extend())
}

func TestShrinkFreesAnEmptyQueue(t *testing.T) {
	var q Queue[int]
	q.Grow(100)
	q.Shrink()
	require.Empty(t, q.slots)
}
