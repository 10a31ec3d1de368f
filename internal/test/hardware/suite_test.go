//go:build linux && (hardware || lab)

package hardware

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// An exchange is a check with a task at each address.
type exchange struct {
	name         string
	listen, dial task
	direction    direction
	// untilCancelled means that listen serves until it is cancelled.
	untilCancelled bool
}

// direction says which host dials.
type direction uint8

const (
	bothDirections direction = iota
	localDials
	peerDials
)

// These follow an exchange's name in the names of its tasks.
const listening, dialing = "/listen", "/dial"

var exchanges = []exchange{
	{name: "stream", listen: acceptStream, dial: dialStream},
	{name: "class", listen: reportClasses, dial: dialClasses, untilCancelled: true},
	{name: "private data", listen: acceptPrivateData, dial: dialPrivateData},
	{name: "send", listen: acceptEndpoint(echoMessages), dial: dialEndpoint(sendMessages)},
	{name: "write", listen: acceptEndpoint(awaitWrites), dial: dialEndpoint(writeMemory)},
	{name: "read", listen: acceptEndpoint(nil), dial: dialEndpoint(readMemory)},
	{name: "revoked key, write", listen: acceptEndpoint(revoke), dial: dialEndpoint(useRevoked(conn.OpWrite))},
	{name: "revoked key, read", listen: acceptEndpoint(revoke), dial: dialEndpoint(useRevoked(conn.OpRead))},
	{name: "datagrams", listen: echoPackets(conn.NeverConnect), dial: sendPackets(conn.NeverConnect), untilCancelled: true},
	{name: "connected datagrams", listen: echoPackets(conn.ConnectOrFail), dial: sendPackets(conn.ConnectOrFail), untilCancelled: true},
	{name: "paths", listen: echoStreams, dial: dialPaths, untilCancelled: true},
	{name: "subnet paths", listen: echoStreams, dial: dialSubnetPaths, untilCancelled: true},
	{name: "killed peer", listen: killVictim, dial: checkKilledPeer, direction: localDials},
	{name: "paused peer", listen: pauseVictim, dial: checkPausedPeer, direction: localDials},
	{name: "rstream as server", listen: runRstreamServer, dial: dialRstream, direction: localDials, untilCancelled: true},
	{name: "rstream as client", listen: acceptRstream, dial: runRstreamClient, direction: peerDials},
	{name: "figures", listen: serveBench, dial: measure, direction: localDials, untilCancelled: true},
}

// soloTasks need no other half.
var soloTasks = map[string]task{
	"adapter":              findAdapter,
	"versions":             listVersions,
	"doctor":               examine,
	"victim":               beVictim,
	"conformance":          runTest("TestConformance"),
	"datagram conformance": withDatagrams(runTest("TestDatagramConformance")),
	"net.Conn":             runTest("TestStreams"),
}

type suite struct {
	options
	report
}

func (s *suite) run(ctx context.Context) {
	s.text("# rdmaconn hardware report", fmt.Sprintf("revision %s, %s, %s", revision, runtime.Version(), s.began.UTC().Format(time.DateOnly)))
	var hosts []*host
	usable := true
	for _, name := range []string{"local", "peer"} {
		h, err := s.connect(ctx, name)
		if err != nil {
			s.row("start", nil, err)
			return
		}
		defer h.close()
		usable = s.inventory(ctx, h) && usable
		hosts = append(hosts, h)
	}
	local, peer := hosts[0], hosts[1]
	if !usable {
		return
	}
	if a, b := local.settings.Network, peer.settings.Network; a != b {
		s.row("network", nil, fmt.Errorf("the local adapter speaks %s, and the peer's %s", a, b))
		return
	}

	s.heading("Between the addresses (> local dials, < peer dials)")
	for _, x := range exchanges {
		if x.direction != peerDials && !s.check(ctx, x, " >", local, peer) {
			return
		}
		if x.direction != localDials && !s.check(ctx, x, " <", peer, local) {
			return
		}
	}
	if s.quick {
		return
	}
	s.heading("Each adapter to itself")
	if s.local == s.peer {
		hosts = hosts[:1]
	}
	for _, name := range []string{"conformance", "datagram conformance", "net.Conn"} {
		var jobs []*job
		for _, h := range hosts {
			jobs = append(jobs, h.start(name, "", suiteLimit))
		}
		for _, j := range jobs {
			output, err := j.wait(ctx)
			s.row(name+", "+j.host.name, output, err)
			if ctx.Err() != nil && err != nil {
				return
			}
		}
	}
}

func (s *suite) connect(ctx context.Context, name string) (*host, error) {
	given := settings{Addr: s.local, Network: s.network, Quick: s.quick, FailureTimeout: s.failureTimeout}
	if name == "peer" {
		given.Addr = s.peer
	}
	s.heading("%s: %v", name, given.Addr)
	if isLocal(given.Addr) {
		return startLocal(ctx, name, given)
	}
	return startRemote(ctx, name, given, s.options)
}

// inventory describes a host, and reports whether an adapter has its address.
func (s *suite) inventory(ctx context.Context, h *host) bool {
	network, err := h.start("adapter", "", checkLimit).wait(ctx)
	if err == nil {
		h.settings.Network = network[0]
	}
	versions, unknown := h.start("versions", "", checkLimit).wait(ctx)
	s.text(versions...)
	usable := s.row("adapter", network, errors.Join(err, unknown))
	findings, err := h.start("doctor", "", checkLimit).wait(ctx)
	s.row("doctor", findings, err)
	return usable
}

// check adds the row of one exchange, and reports whether the run can go on.
func (s *suite) check(ctx context.Context, x exchange, way string, dialer, listener *host) bool {
	output, err := x.run(ctx, dialer, listener)
	s.row(x.name+way, output, err)
	select {
	case <-ctx.Done():
	case <-dialer.gone:
	case <-listener.gone:
	default:
		return true
	}
	s.row("the remaining checks", nil, errors.New("not run"))
	return false
}

func (x exchange) run(ctx context.Context, dialer, listener *host) ([]string, error) {
	server := listener.start(x.name+listening, "", checkLimit+grace)
	defer server.cancel()
	target, err := server.next(ctx)
	if err != nil {
		return nil, err
	}
	output, err := dialer.start(x.name+dialing, target, checkLimit).wait(ctx)
	if _, omitted := errors.AsType[notApplicable](err); omitted {
		return output, err
	}
	if x.untilCancelled {
		server.cancel()
	} else if err != nil {
		// The listener may know why, or may never have been reached.
		defer time.AfterFunc(time.Second, server.cancel).Stop()
	}
	more, serverErr := server.wait(ctx)
	return append(output, more...), errors.Join(err, serverErr)
}
