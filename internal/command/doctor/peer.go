package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Peer probes a listener through each of providers. The listener's application sees no
// connection.
func Peer(ctx context.Context, providers []provider.Provider, address string, timeout time.Duration) []Finding {
	each := make([][]Finding, len(providers))
	var wg sync.WaitGroup
	for i, p := range providers {
		wg.Go(func() {
			config := pathsel.Config{Providers: []provider.Provider{p}, IgnoreAdvertised: true, Timeout: timeout}
			paths, err := config.Enumerate(ctx, "rdma", address)
			each[i] = reach(ctx, p, paths, err, timeout)
		})
	}
	wg.Wait()

	findings := slices.Concat(each...)
	if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Status == OK || f.Status == Failure }) {
		findings = append(findings, check{"peer", address}.found(Failure,
			"start a listener there, such as rdmaconn bench --listen :7471, and run rdmaconn doctor there too",
			"no provider reaches it"))
	}
	return findings
}

// reach reports on the best of p's paths. It says nothing of a provider with no device,
// since Examine has reported that, nor of shared memory if the peer is on another host.
func reach(ctx context.Context, p provider.Provider, paths []provider.Path, err error, limit time.Duration) []Finding {
	c := check{"peer", verbs.Name(p)}
	if err == nil {
		best := max(slices.IndexFunc(paths, func(path provider.Path) bool { return path.Reachable.Value }), 0)
		path := paths[best]
		if path.Reachable.Value && path.Latency.Known() {
			latency := path.Latency.Value.Round(100 * time.Nanosecond)
			return []Finding{c.ok("round trip %v from %v to %v", latency, path.Local, path.Remote)}
		}
		err = path.Err
		if err == nil {
			err = probeError(ctx, path, limit)
		}
		if err == nil || (path.Reachable.Value && shortageRemedy(err) == "") {
			return []Finding{c.ok("%v answers; its round trip is unknown, since it took no probe", path.Remote)}
		}
	}
	if _, listErr := p.Devices(); errors.Is(listErr, conn.ErrNoDevice) || errors.Is(err, verbs.ErrNotLocal) {
		return nil
	}
	// An adapter that cannot reach the peer is worse than none: its speed is lost, and each
	// dial is delayed by trying it.
	status := Note
	switch {
	case shortageRemedy(err) != "":
		status = Failure
	case p.Backend() == provider.Adapter && !errors.Is(err, conn.ErrNoDevice):
		status = Warning
	}
	return []Finding{c.found(status, peerRemedy(p, err), "%v", err)}
}

// probeError probes path again, and returns why that fails. A path does not keep the error
// of a probe that was refused or could not be made, since that says nothing against it.
func probeError(ctx context.Context, path provider.Path, timeout time.Duration) error {
	client, err := dial.Probe(ctx, path.Provider.(verbs.Provider), path, verbs.Options{FailureTimeout: timeout})
	if err == nil {
		client.Close()
	}
	return err
}

func peerRemedy(p provider.Provider, err error) string {
	_, unknownName := errors.AsType[*net.DNSError](err)
	switch {
	case unknownName:
		return "check the name, or give an IP address"
	case errors.Is(err, conn.ErrNoDevice):
		return fmt.Sprintf("to use it, give an address of the peer that %s routes to", verbs.Name(p))
	case errors.Is(err, conn.ErrNoListener):
		return fmt.Sprintf("check the port, and that the peer listens on the network %s", p.Network())
	case p.Network() == "roce":
		return "the peer needs a RoCE adapter or a listener on software RoCE, " +
			"with UDP port 4791 open both ways and no NAT between"
	case p.Network() == "iwarp" && p.Backend() == provider.Adapter:
		return "check the route, and that firewalls pass that TCP port and, if iwpmd runs, UDP port 3935"
	case p.Network() == "iwarp", p.Network() == "shm":
		return "check the route, and that firewalls pass that TCP port"
	}
	return "check that both ports are active, and in one subnet and partition"
}
