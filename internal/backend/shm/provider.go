package shm

import (
	"context"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/rdmaconn/rdmaconn/internal/backend/softiwarp"
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	deviceName = "shm"
	// maxDirLen leaves room for a socket's name in the 107 bytes that Linux allows its path.
	maxDirLen = 64
)

// overTCP carries the requests that ask for an offer.
var overTCP = softiwarp.New(softiwarp.Config{DisablePortMapper: true})

// Config configures a Provider. Package provider/shm documents it.
type Config struct {
	Dir string
}

// A Provider implements verbs.LocalProvider. It has no state, so two with the same Config
// are equal.
type Provider struct {
	sealed.Seal
	softmem.Opener
	config Config
}

var _ verbs.LocalProvider = Provider{}

// New returns a Provider. If c is not valid, each use of the Provider fails.
func New(c Config) Provider { return Provider{config: c} }

// dirID returns what names the provider's directory, or the reason why the provider cannot
// be used. It looks each time, since a volume may be mounted late.
func (p Provider) dirID() (string, error) {
	dir := p.config.Dir
	if dir == "" || errUnsupported != nil {
		return noDir, errUnsupported
	}
	if !filepath.IsAbs(dir) || len(dir) > maxDirLen {
		return "", fmt.Errorf("shm: Dir is %q, and must be an absolute path of at most %d bytes", dir, maxDirLen)
	}
	info, err := os.Stat(dir)
	switch {
	case err != nil:
		return "", fmt.Errorf("shm: Dir: %w", err)
	case !info.IsDir():
		return "", fmt.Errorf("shm: Dir %q is not a directory", dir)
	case info.Mode()&(fs.ModeSticky|0o002) == 0o002:
		return "", fmt.Errorf("shm: any user can replace the sockets in Dir %q; run chmod +t or o-w on it", dir)
	}
	return fileID(info), nil
}

// Network implements provider.Provider.
func (Provider) Network() string { return "shm" }

// Backend implements provider.Provider.
func (Provider) Backend() provider.Backend { return provider.Software }

// Devices implements provider.Provider. There is one, which has all of the host's addresses.
func (p Provider) Devices() ([]provider.Device, error) {
	if _, err := p.dirID(); err != nil {
		return nil, err
	}
	interfaces, err := overTCP.Devices()
	device := provider.Device{Name: deviceName, Port: 1, Up: true}
	for _, d := range interfaces {
		device.Addrs = append(device.Addrs, d.Addrs...)
	}
	return []provider.Device{device}, err
}

// Traits implements verbs.Provider.
func (Provider) Traits() verbs.Traits {
	return verbs.Traits{
		Wildcard:       true,
		MaxConnectData: maxPrivateData,
		MaxAcceptData:  maxPrivateData,
		MaxRejectData:  maxPrivateData,
	}
}

// Route implements verbs.Provider.
func (p Provider) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	if _, err := p.Ask(q.Remote); err != nil {
		return provider.Path{}, err
	}
	route, err := overTCP.Route(ctx, q)
	if err != nil {
		return provider.Path{}, err
	}
	return p.path(route.Local, q.Remote), nil
}

func (p Provider) path(local netip.Addr, remote netip.AddrPort) provider.Path {
	return provider.Path{Provider: p, Device: deviceName, Port: 1, Local: local, Remote: remote}
}

// info describes a connection. depths has the read depths of this end.
func (p Provider) info(local, remote netip.AddrPort, depths verbs.Params) verbs.Info {
	return verbs.Info{
		Local:          local,
		Remote:         remote,
		Path:           p.path(local.Addr(), remote),
		InitiatorDepth: depths.InitiatorDepth,
		ResponderDepth: depths.ResponderDepth,
	}
}

// Paths implements verbs.Provider.
func (p Provider) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	path, err := p.Route(ctx, q)
	if err != nil {
		return nil, err
	}
	return []provider.Path{path}, nil
}

// Watch implements verbs.Provider.
func (Provider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	return overTCP.Watch(notify)
}
