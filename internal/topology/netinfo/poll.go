package netinfo

import (
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const pollInterval = 2 * time.Second

// poll starts a goroutine that lists the links from time to time, and publishes their changes.
func poll(publish func(verbs.Change)) (unsubscribe func(), err error) {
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

// publishDifferences publishes the changes between two listings of the links.
func publishDifferences(before, after links, publish func(verbs.Change)) {
	// publishMissing reports the addresses of l that other lacks.
	publishMissing := func(l, other *link, down bool) {
		for _, p := range l.addrs {
			if other == nil || !slices.Contains(other.addrs, p) {
				publish(verbs.Change{Kind: verbs.AddressChanged, Interface: l.name, Addr: l.addr(p), Down: down})
			}
		}
	}
	for _, old := range before {
		current := after.byIndex(old.index)
		publishMissing(old, current, true)
		publishLinkChange(old, current, publish)
	}
	for _, current := range after {
		old := before.byIndex(current.index)
		if old == nil {
			publishLinkChange(nil, current, publish)
		}
		publishMissing(current, old, false)
	}
}
