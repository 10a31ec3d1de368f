package ib

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// idleTimeout is how long a session stays open after its last use.
	idleTimeout = 5 * time.Minute
	// maintenanceInterval is how often idle sessions are closed, and missing ones opened.
	maintenanceInterval = 30 * time.Second
)

// A session is an SA client on one local port.
type session struct {
	*sa.Client

	// sessions.mu guards the fields below.
	interfaces map[string]bool // the network interfaces known to be on the port
	users      int             // calls of acquire without a release
	lastUsed   time.Time
}

// sessions holds a session for each port whose paths were recently listed or dialed,
// and for every port while there is a watcher.
type sessions struct {
	// openMu is held while a session opens or closes, which can take seconds. A new session
	// on a port would get no traps until the old one has closed. It is taken before mu.
	openMu sync.Mutex
	// opening lets concurrent callers share one attempt to open a port's session.
	opening singleflight.Group

	// mu is never held for long, since each dial and each watcher's stop takes it.
	mu     sync.Mutex
	byPort map[port]*session
	// wake wakes maintenanceLoop. It is nil while that is not running.
	wake chan struct{}
	// watching is len(watchers), for code that holds mu and so cannot read the map.
	watching int

	// notifyMu guards watchers, and is held while they are called.
	notifyMu sync.Mutex
	watchers map[*func(verbs.Change)]struct{}

	// changedLinks holds the names of the interfaces whose link has changed since the
	// last maintenance. The name "" stands for all of them.
	changedLinks sync.Map
}

// acquire returns the session of route's port, which stays open until release. If ctx
// ends while the session is opening, the opening carries on.
func (f *fabric) acquire(ctx context.Context, route provider.Path) (*session, error) {
	at := port{route.Device, route.Port}
	for opened := false; ; opened = true {
		f.mu.Lock()
		s := f.byPort[at]
		// A session that fails as soon as it opens is used, and gives its error.
		if s != nil && (opened || s.Err() == nil) {
			s.interfaces[route.Interface] = true
			s.users++
			f.mu.Unlock()
			return s, nil
		}
		f.mu.Unlock()
		shared := f.opening.DoChan(fmt.Sprint(at), func() (any, error) { return nil, f.openSession(at, time.Now()) })
		select {
		case result := <-shared:
			if result.Err != nil {
				return nil, result.Err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (f *fabric) release(s *session) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s.users--
	s.lastUsed = time.Now()
}

// touch returns a port's session, if it has one, and restarts its idle timeout.
func (f *fabric) touch(at port) *session {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.byPort[at]
	if s != nil {
		s.lastUsed = time.Now()
	}
	return s
}

// openSession opens a session on a port, unless it has one that works. Its idle timeout
// runs from lastUsed.
func (f *fabric) openSession(at port, lastUsed time.Time) error {
	f.openMu.Lock()
	defer f.openMu.Unlock()
	f.mu.Lock()
	old := f.byPort[at]
	f.mu.Unlock()
	if old != nil {
		if old.Err() == nil {
			return nil
		}
		_ = old.Close()
	}
	t, err := f.open(at.device, at.number)
	if err != nil {
		return err
	}
	s := &session{Client: sa.New(t), interfaces: map[string]bool{}, lastUsed: lastUsed}
	s.Watch(f.notify)

	f.mu.Lock()
	defer f.mu.Unlock()
	if f.byPort == nil {
		f.byPort = map[port]*session{}
	}
	f.byPort[at] = s
	f.requestMaintenanceLocked()
	return nil
}

// closeIdle closes the sessions that have failed and, if there is no watcher, those that
// have been unused for idle or longer.
func (f *fabric) closeIdle(idle time.Duration) {
	f.openMu.Lock()
	defer f.openMu.Unlock()
	var closing []*session
	f.mu.Lock()
	for at, s := range f.byPort {
		unused := f.watching == 0 && s.users == 0 && time.Since(s.lastUsed) >= idle
		if s.Err() != nil || unused {
			closing = append(closing, s)
			delete(f.byPort, at)
		}
	}
	f.mu.Unlock()
	for _, s := range closing {
		_ = s.Close()
	}
}

// closeUnused closes every session that is not in use.
func (f *fabric) closeUnused() {
	f.closeIdle(0)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.wake != nil {
		wakeup.Send(f.wake)
	}
}

// Watch calls notify for each change in the subnet of any port. It reports nothing
// for a port whose umad device cannot be opened.
func (f *fabric) Watch(notify func(verbs.Change)) (stop func(), err error) {
	f.addWatcher(&notify)
	return sync.OnceFunc(func() { f.removeWatcher(&notify) }), nil
}

func (f *fabric) addWatcher(notify *func(verbs.Change)) {
	f.notifyMu.Lock()
	if f.watchers == nil {
		f.watchers = map[*func(verbs.Change)]struct{}{}
	}
	f.watchers[notify] = struct{}{}
	f.notifyMu.Unlock()

	f.mu.Lock()
	defer f.mu.Unlock()
	f.watching++
	if f.watching == 1 {
		f.requestMaintenanceLocked() // to open a session on every port
	}
}

func (f *fabric) removeWatcher(notify *func(verbs.Change)) {
	f.notifyMu.Lock()
	delete(f.watchers, notify)
	f.notifyMu.Unlock()

	f.mu.Lock()
	defer f.mu.Unlock()
	f.watching--
	if f.watching == 0 {
		f.requestMaintenanceLocked() // to close the idle sessions
	}
}

func (f *fabric) notify(change verbs.Change) {
	f.notifyMu.Lock()
	defer f.notifyMu.Unlock()
	for notify := range f.watchers {
		(*notify)(change)
	}
}

// requestMaintenanceLocked wakes maintenanceLoop, and starts it if need be. The caller
// holds f.mu.
func (f *fabric) requestMaintenanceLocked() {
	if f.wake == nil {
		f.wake = make(chan struct{}, 1)
		go f.maintenanceLoop(f.wake)
	}
	wakeup.Send(f.wake)
}

// maintenanceLoop calls maintain when it is woken, when a link comes up, and every
// maintenanceInterval. It returns once there are no sessions and no watchers.
func (f *fabric) maintenanceLoop(wake chan struct{}) {
	stop, err := f.watchLinks(func(c verbs.Change) {
		if (c.Kind == verbs.LinkChanged || c.Kind == verbs.DeviceChanged) && !c.Down {
			f.changedLinks.Store(c.Interface, true)
			wakeup.Send(wake)
		}
	})
	if err == nil { // without link events, the sessions rely on their own timeouts
		defer stop()
	}
	tick := time.NewTicker(maintenanceInterval)
	defer tick.Stop()
	for {
		select {
		case <-wake:
		case <-tick.C:
		}
		if !f.maintain() {
			return
		}
	}
}

// maintain opens, resets and closes sessions. It reports whether maintenanceLoop is
// still needed.
func (f *fabric) maintain() bool {
	f.resetChanged()
	f.closeIdle(idleTimeout)

	f.mu.Lock()
	watched := f.watching > 0
	needed := watched || len(f.byPort) > 0
	if !needed {
		f.wake = nil
	}
	f.mu.Unlock()
	if watched {
		f.openAll()
	}
	return needed
}

// resetChanged resets the sessions of the links that have come up, since a port that has
// been down has missed traps.
func (f *fabric) resetChanged() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for iface := range f.changedLinks.Range {
		f.changedLinks.Delete(iface)
		for _, s := range f.byPort {
			if s.interfaces[iface.(string)] || iface == "" {
				s.Reset()
			}
		}
	}
}

// openAll opens a session on each port that is up. What fails is tried again at the next
// maintenance, and Paths reports the error.
func (f *fabric) openAll() {
	devices, _ := f.devices()
	for _, d := range devices {
		at := port{d.Name, d.Port}
		if !d.Up || f.openSession(at, time.Time{}) != nil {
			continue
		}
		f.mu.Lock()
		if s := f.byPort[at]; s != nil {
			s.interfaces[d.Interface] = true
		}
		f.mu.Unlock()
	}
}
