package multipath

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A watchedProvider gives its subscriber to the test.
type watchedProvider struct {
	verbs.Provider
	notify func(verbs.Change)
}

func (p *watchedProvider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	p.notify = notify
	return func() {}, nil
}

func TestFloodOfChangesTakesOneGoroutine(t *testing.T) {
	const changes = 10_000
	c := newConn(terms{paths: 2}, secret{}, Config{Timeout: time.Hour})
	defer c.Abort()
	p := new(watchedProvider)
	c.watchProvider(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	before := runtime.NumGoroutine()
	for range changes {
		p.notify(verbs.Change{Kind: verbs.LinkChanged})
	}
	require.Less(t, runtime.NumGoroutine()-before, changes/10)
}
