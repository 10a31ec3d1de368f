package ib

import (
	"sync"
	"time"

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

// acquire returns the session of route's port, which stays open until release.
func (f *fabric) acquire(route provider.Path) (*session, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s, err := f.openSessionLocked(port{route.Device, route.Port}, route.Interface)
	if err == nil {
		s.users++
	}
	return s, err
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

// openSessionLocked returns the session of a port, and opens one if there is none or
// it has failed. The caller holds f.mu.
func (f *fabric) openSessionLocked(at port, iface string) (*session, error) {
	s := f.byPort[at]
	if s != nil && s.Err() != nil {
		f.closeSessionLocked(at)
		s = nil
	}
	if s == nil {
		t, err := f.open(at.device, at.number)
		if err != nil {
			return nil, err
		}
		s = &session{Client: sa.New(t), interfaces: map[string]bool{}}
		s.Watch(f.notify)
		if f.byPort == nil {
			f.byPort = map[port]*session{}
		}
		f.byPort[at] = s
		f.requestMaintenanceLocked()
	}
	s.interfaces[iface] = true
	return s, nil
}

// closeSessionLocked closes a port's session. The caller holds f.mu throughout,
// because a new session on the port would get no traps until the old one has closed.
func (f *fabric) closeSessionLocked(at port) {
	_ = f.byPort[at].Close()
	delete(f.byPort, at)
}

// closeIdleLocked closes the sessions that have failed and, if there is no watcher,
// those that have been unused for idle or longer. The caller holds f.mu.
func (f *fabric) closeIdleLocked(idle time.Duration) {
	for at, s := range f.byPort {
		unused := f.watching == 0 && s.users == 0 && time.Since(s.lastUsed) >= idle
		if s.Err() != nil || unused {
			f.closeSessionLocked(at)
		}
	}
}

// closeUnused closes every session that is not in use.
func (f *fabric) closeUnused() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closeIdleLocked(0)
	if f.wake != nil {
		signal(f.wake)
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
	signal(f.wake)
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// maintenanceLoop calls maintain when it is woken, when a link comes up, and every
// maintenanceInterval. It returns once there are no sessions and no watchers.
func (f *fabric) maintenanceLoop(wake chan struct{}) {
	stop, err := f.watchLinks(func(c verbs.Change) {
		if (c.Kind == verbs.LinkChanged || c.Kind == verbs.DeviceChanged) && !c.Down {
			f.changedLinks.Store(c.Interface, true)
			signal(wake)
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
	f.mu.Lock()
	defer f.mu.Unlock()
	// A port that has been down has missed traps.
	for iface := range f.changedLinks.Range {
		f.changedLinks.Delete(iface)
		for _, s := range f.byPort {
			if s.interfaces[iface.(string)] || iface == "" {
				s.Reset()
			}
		}
	}
	f.closeIdleLocked(idleTimeout)
	if f.watching > 0 {
		devices, _ := f.devices()
		for _, d := range devices {
			if d.Up {
				_, _ = f.openSessionLocked(port{d.Name, d.Port}, d.Interface) // Paths reports the error
			}
		}
	} else if len(f.byPort) == 0 {
		f.wake = nil
	}
	return f.wake != nil
}
