package conn

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Advertise says what a listener tells those who probe it with package pathsel.
// The zero value tells anyone who can connect its addresses, with their link
// speeds and the names of their ports and adapters.
type Advertise struct {
	// Only, if not empty, limits the list to the addresses in these prefixes.
	Only []netip.Prefix
	// Labels add failure domains to the addresses that they cover: at most 32.
	Labels []qos.Label
	// Off empties the list. Probes still measure the path.
	Off bool
	// RefuseProbes rejects probes, as a C listener does.
	RefuseProbes bool
}

const (
	maxLabels = 32
	// advertLife lets the probes of one listing share one look at the system.
	advertLife = 100 * time.Millisecond
)

func (a *Advertise) validate() error {
	if len(a.Labels) > maxLabels {
		return fmt.Errorf("%d Advertise.Labels are over the limit of %d", len(a.Labels), maxLabels)
	}
	var errs []error
	for _, label := range a.Labels {
		errs = append(errs, label.Validate())
	}
	if slices.ContainsFunc(a.Only, func(p netip.Prefix) bool { return !p.IsValid() }) {
		errs = append(errs, errors.New("a prefix in Advertise.Only is invalid"))
	}
	return errors.Join(errs...)
}

// A probeDesk answers the probes that reach a listener of streams or of
// endpoints, apart from its backlog and its application.
type probeDesk struct {
	server *probe.Server // nil refuses them
	config stream.Config
}

func (lc *ListenConfig) newProbeDesk(bindings func() []Attempt) *probeDesk {
	d := &probeDesk{config: stream.Config{Options: lc.options(), MaxWindow: lc.MaxWindow}}
	if !lc.Advertise.RefuseProbes {
		d.server = probe.NewServer((&advertiser{Advertise: lc.Advertise, bindings: bindings}).addresses)
	}
	return d
}

// serve passes l's other requests to handle, until l fails. Its probes end with it.
func (d *probeDesk) serve(ctx context.Context, l verbs.Listener, handle func(verbs.Request)) error {
	var probes sync.WaitGroup
	defer probes.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		req, err := l.Next(ctx)
		if err != nil {
			return err
		}
		if hello, is := probe.Recognize(req.Params().PrivateData); !is {
			handle(req)
		} else if d.server == nil {
			_ = req.Reject(stream.Refusal(nil)) // the peer may have gone
		} else if answer := d.server.Admit(req, hello, d.config); answer != nil {
			probes.Go(func() { answer(ctx) })
		}
	}
}

// An advertiser keeps the list of a listener's addresses.
type advertiser struct {
	Advertise
	bindings func() []Attempt

	mu   sync.Mutex
	at   time.Time
	list []probe.Address
}

func (a *advertiser) addresses() []probe.Address {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.Off && (a.list == nil || time.Since(a.at) > advertLife) {
		a.list = nil
		devices := make(map[provider.Provider][]provider.Device)
		for _, b := range a.bindings() {
			if b.Err != nil {
				continue
			}
			if devices[b.Provider] == nil {
				devices[b.Provider], _ = b.Provider.Devices() // without them it has nothing to list
			}
			a.addBinding(b, devices[b.Provider])
		}
		a.at = time.Now()
	}
	return a.list
}

func (a *advertiser) addBinding(b Attempt, devices []provider.Device) {
	bound, found := b.Addr.Addr(), false
	for _, d := range devices {
		for _, addr := range d.Addrs {
			if addr == bound || bound.IsUnspecified() && (bound.Is6() || addr.Is4()) {
				a.add(b.Provider, d, addr)
				found = true
			}
		}
	}
	if !found && bound.IsLoopback() { // no interface lists all of 127/8
		a.add(b.Provider, provider.Device{}, bound)
	}
}

func (a *advertiser) add(p provider.Provider, d provider.Device, addr netip.Addr) {
	if len(a.Only) > 0 && !slices.ContainsFunc(a.Only, func(p netip.Prefix) bool { return p.Contains(addr.WithZone("")) }) {
		return
	}
	if i := slices.IndexFunc(a.list, func(known probe.Address) bool { return known.Addr == addr }); i >= 0 {
		a.list[i].Networks = append(a.list[i].Networks, p.Network())
		return
	}
	var parts []qos.Component
	if p.Backend() != provider.Simulated { // that fabric reports the far end itself
		parts, _ = netinfo.Components(addr) // without them the far end is unknown
	}
	interfaces := []string{d.Interface}
	for _, part := range parts {
		if part.Kind == qos.Port {
			interfaces = append(interfaces, part.Name)
		}
	}
	for _, label := range a.Labels {
		for _, name := range interfaces {
			if part, ok := label.Component(qos.Local, addr, name); ok && !slices.Contains(parts, part) {
				parts = append(parts, part)
			}
		}
	}
	a.list = append(a.list, probe.Address{Addr: addr, Networks: []string{p.Network()}, Rate: d.Rate, Components: parts})
}
