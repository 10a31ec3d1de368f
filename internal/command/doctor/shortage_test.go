package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

func TestAShortageHasItsOwnRemedyInEveryCheck(t *testing.T) {
	for remedy, shortage := range map[string]error{
		"raise ulimit -n":     syscall.EMFILE,
		"fs.file-max":         syscall.ENFILE,
		"ip_local_port_range": verbs.NoFreePort(syscall.EADDRINUSE),
		"ulimit -l":           &verbs.MemoryLimitError{},
		"memory.max":          syscall.ENOBUFS,
	} {
		err := fmt.Errorf("look: %w", shortage)
		for name, fault := range map[string]func(*Host){
			"adapters":  func(h *Host) { h.Err = err },
			"library":   func(h *Host) { h.Libraries[0].Err = err },
			"node":      func(h *Host) { h.Nodes[0].Err = err },
			"device":    func(h *Host) { h.Openings["mlx5_0"] = Opening{Err: err} },
			"trial":     func(h *Host) { h.Trials[tried], h.Ports[0].NodeGUID = err, 0 },
			"subnet":    func(h *Host) { h.SubnetAccess = map[string]error{"mlx5_0:1": err} },
			"netlink":   func(h *Host) { h.NoNetlink = err },
			"TCP":       func(h *Host) { h.NoTCP = err },
			"RoCE":      func(h *Host) { h.NoSoftwareRoCE = err },
			"UDP table": func(h *Host) { h.NoUDPTable = err },
		} {
			h := healthy()
			fault(&h)
			assert.Regexp(t, "look: .* -> .*"+remedy, problems(t, h), name)
		}
	}
}

// A failingProvider has real routes, and makes no connection.
type failingProvider struct {
	verbs.Provider
	err error
}

func (p *failingProvider) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	paths, err := p.Provider.Paths(ctx, q)
	for i := range paths {
		paths[i].Provider = p
	}
	return paths, err
}

func (p *failingProvider) NewQP(context.Context, provider.Path, verbs.QPConfig) (verbs.ActiveQP, error) {
	return nil, p.err
}

func TestPeerNamesAShortageAtEitherEnd(t *testing.T) {
	refusal := func(why error) error {
		return &verbs.RejectError{Reason: verbs.RejectApplication, Data: stream.Refusal(why)}
	}
	peer := netip.MustParseAddrPort("127.0.0.1:7471")
	for want, err := range map[string]error{
		`failure: .* -> on the peer, raise ulimit -l`:               refusal(verbs.ErrNoMemory),
		`failure: .* -> on the peer, .*rdma.max`:                    refusal(verbs.ErrNoQueuePairs),
		`failure: out of lockable memory.* -> raise ulimit -l`:      &verbs.MemoryLimitError{},
		`failure: no local port is free.* -> .*ip_local_port_range`: verbs.NoFreePort(syscall.EADDRNOTAVAIL),
		`ok: 127.0.0.1:7471 answers`:                                refusal(nil),
	} {
		p := &failingProvider{iwarp.Software(iwarp.Config{}).(verbs.Provider), err}
		findings := Peer(t.Context(), []provider.Provider{p}, peer.String(), time.Minute)
		require.Len(t, findings, 1, want)
		f := findings[0]
		assert.Regexp(t, "^"+want, fmt.Sprintf("%s: %s -> %s", f.Status, f.Detail, f.Remedy))
	}
}
