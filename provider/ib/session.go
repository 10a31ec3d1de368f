package ib

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// idleTimeout is how long a session outlives its last use.
	idleTimeout = 5 * time.Minute
	// tendInterval is how often idle sessions are closed, and missing ones opened.
	tendInterval = 30 * time.Second
)

// A session is an SA client on one local port.
type session struct {
	*sa.Client
	// sessions.mu guards the rest. interfaces are those known to be on the port.
	interfaces map[string]bool
	users      int
	used       time.Time
}

// sessions are open on the ports whose paths have lately been listed or dialed,
// and on all ports while anyone watches. A goroutine tends them while there are
// any, or any watchers.
type sessions struct {
	mu     sync.Mutex
	byPort map[port]*session
	// kick wakes the goroutine, and is nil while there is none.
	kick chan struct{}
	// watching is len(watchers).
	watching int

	// notifyMu is held while watchers are called.
	notifyMu sync.Mutex
	watchers map[*func(verbs.Change)]struct{}

	// flapped holds the interfaces whose link has changed; "" stands for all.
	flapped sync.Map
}

// acquire returns the session of route's port, which stays open until release.
func (f *fabric) acquire(route provider.Path) (*session, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s, err := f.session(port{route.Device, route.Port}, route.Interface)
	if err == nil {
		s.users++
	}
	return s, err
}

func (f *fabric) release(s *session) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s.users--
	s.used = time.Now()
}

// touch returns a port's session, if it has one, and puts off its closing.
func (f *fabric) touch(at port) *session {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.byPort[at]
	if s != nil {
		s.used = time.Now()
	}
	return s
}

// session returns a working session for a port. The caller holds mu.
func (f *fabric) session(at port, iface string) (*session, error) {
	s := f.byPort[at]
	if s != nil && s.Err() != nil {
		f.retire(at)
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
		f.wake()
	}
	s.interfaces[iface] = true
	return s, nil
}

// retire closes a session. The caller holds mu throughout, since a new session on
// the port would get no Reports until the old one has gone.
func (f *fabric) retire(at port) {
	_ = f.byPort[at].Close()
	delete(f.byPort, at)
}

// closeIdle closes the sessions that nobody watches and that have not been used
// for a while. The caller holds mu.
func (f *fabric) closeIdle(idle time.Duration) {
	for at, s := range f.byPort {
		if s.Err() != nil || f.watching == 0 && s.users == 0 && time.Since(s.used) >= idle {
			f.retire(at)
		}
	}
}

// closeUnused closes every session that is not in use.
func (f *fabric) closeUnused() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closeIdle(0)
	if f.kick != nil {
		signal(f.kick)
	}
}

// Watch passes on the changes in every port's subnet. A port without access to
// umad has none to pass on.
func (f *fabric) Watch(notify func(verbs.Change)) (stop func(), err error) {
	change := func(edit func(), by int) {
		f.notifyMu.Lock()
		if f.watchers == nil {
			f.watchers = map[*func(verbs.Change)]struct{}{}
		}
		edit()
		f.notifyMu.Unlock()

		f.mu.Lock()
		defer f.mu.Unlock()
		if f.watching += by; f.watching == max(by, 0) { // the first came, or the last went
			f.wake()
		}
	}
	change(func() { f.watchers[&notify] = struct{}{} }, 1)
	return sync.OnceFunc(func() { change(func() { delete(f.watchers, &notify) }, -1) }), nil
}

func (f *fabric) notify(change verbs.Change) {
	f.notifyMu.Lock()
	defer f.notifyMu.Unlock()
	for notify := range f.watchers {
		(*notify)(change)
	}
}

// wake has the sessions tended soon. The caller holds mu.
func (f *fabric) wake() {
	if f.kick == nil {
		f.kick = make(chan struct{}, 1)
		go f.keep(f.kick)
	}
	signal(f.kick)
}

func signal(kick chan<- struct{}) {
	select {
	case kick <- struct{}{}:
	default:
	}
}

// keep tends the sessions until there is no more need.
func (f *fabric) keep(kick chan struct{}) {
	stop, err := f.watchLinks(func(c verbs.Change) {
		if (c.Kind == verbs.LinkChanged || c.Kind == verbs.DeviceChanged) && !c.Down {
			f.flapped.Store(c.Interface, true)
			signal(kick)
		}
	})
	if err == nil { // otherwise the sessions' own timeouts must do
		defer stop()
	}
	tick := time.NewTicker(tendInterval)
	defer tick.Stop()
	for {
		select {
		case <-kick:
		case <-tick.C:
		}
		if !f.tend() {
			return
		}
	}
}

// tend opens, resets and closes sessions, and reports whether to go on.
func (f *fabric) tend() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	// A port that has been down has missed traps.
	for iface := range f.flapped.Range {
		f.flapped.Delete(iface)
		for _, s := range f.byPort {
			if s.interfaces[iface.(string)] || iface == "" {
				s.Reset()
			}
		}
	}
	f.closeIdle(idleTimeout)
	if f.watching > 0 {
		devices, _ := f.devices()
		for _, d := range devices {
			if d.Up {
				_, _ = f.session(port{d.Name, d.Port}, d.Interface) // Paths reports why not
			}
		}
	} else if len(f.byPort) == 0 {
		f.kick = nil
	}
	return f.kick != nil
}
