package netinfo

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestWatchLeavesNothingBehind(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	var first, second int
	stopFirst, err := Watch(func(c verbs.Change) {
		if c.Interface == "made up" {
			first++
		}
	})
	require.NoError(t, err)
	stopSecond, err := Watch(func(c verbs.Change) {
		if c.Interface == "made up" {
			second++
		}
	})
	require.NoError(t, err)
	publish(verbs.Change{Kind: verbs.LinkChanged, Interface: "made up"})
	stopFirst()
	stopFirst()
	publish(verbs.Change{Kind: verbs.LinkChanged, Interface: "made up"})
	stopSecond()
	assert.Equal(t, [2]int{1, 2}, [2]int{first, second})
	assert.False(t, watched.Load())
}
