package ib

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Linux delivers a port's traps to only one process, so a process that only listens
// must not subscribe to them.
func TestWatchingTheHostSubscribesToNothing(t *testing.T) {
	p, f := newAdapters()
	stop, err := verbs.WatchHost(p, func(verbs.Change) {})
	require.NoError(t, err)
	defer stop()
	require.Zero(t, f.watching)
}
