//go:build !linux

package netinfo

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// changesArePushed is false because a subscription polls, and so learns of changes late.
const changesArePushed = false

const pollInterval = 2 * time.Second

func readLinks() (links, error) { return portableLinks() }

func lookUp(local, remote netip.Addr, via *link) (route, error) {
	return portableLookUp(local, remote, via)
}

func inspect(*link) hardware { return hardware{} }

// Pin checks that path still exists, and returns [verbs.ErrStalePath] if not.
// On these systems the source address alone chooses the interface.
func Pin(_ uintptr, path provider.Path) error {
	_, err := Detour(path)
	return err
}

// subscribe starts a goroutine that polls the links and publishes their changes.
func subscribe(publish func(verbs.Change)) (unsubscribe func(), err error) {
	before, err := readLinks()
	if err != nil {
		return nil, err
	}
	stop, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		tick := time.NewTicker(pollInterval)
		defer tick.Stop()
		for {
			select {
			case <-stop:
				return
			case <-tick.C:
			}
			if after, err := readLinks(); err == nil {
				publishDifferences(before, after, publish)
				before = after
			}
		}
	}()
	return func() {
		close(stop)
		<-done
	}, nil
}
