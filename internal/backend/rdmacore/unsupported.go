//go:build !(linux && (amd64 || arm64) && (cgo || rdmadevice))

package rdmacore

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// errBuild says why this build does not support adapters.
var errBuild = func() error {
	if runtime.GOOS == "linux" && (runtime.GOARCH == "amd64" || runtime.GOARCH == "arm64") {
		return fmt.Errorf("%w: this program was built without adapters; "+
			"build it with CGO_ENABLED=1 or -tags rdmadevice", verbs.ErrNoDevice)
	}
	return fmt.Errorf("%w: adapters need linux/amd64 or linux/arm64, not %s/%s",
		verbs.ErrNoDevice, runtime.GOOS, runtime.GOARCH)
}()

func checkAccess() error { return errBuild }

func (d *Diagnosis) inspectAccess([]sysfs.Port) {}

// NewQP implements verbs.Provider.
func (p *Provider) NewQP(context.Context, provider.Path, verbs.QPConfig) (verbs.ActiveQP, error) {
	return nil, errBuild
}

// OpenDomain implements verbs.Provider.
func (p *Provider) OpenDomain(context.Context, string) (verbs.OpenedDomain, error) {
	return verbs.OpenedDomain{}, errBuild
}

// Listen implements verbs.Provider.
func (p *Provider) Listen(netip.AddrPort, verbs.ListenConfig) (verbs.Listener, error) {
	return nil, errBuild
}

// ListenDatagram implements verbs.DatagramProvider.
func (p *Provider) ListenDatagram(netip.AddrPort, verbs.DatagramConfig) (verbs.DatagramQP, error) {
	if p.network == IWARP {
		return nil, errNoDatagrams
	}
	return nil, errBuild
}

// Watch implements verbs.Provider. Nothing can change for this build.
func (p *Provider) Watch(func(verbs.Change)) (stop func(), err error) { return func() {}, nil }

// ResolveGIDs returns route with its ports' GIDs and partition key.
func (p *Provider) ResolveGIDs(context.Context, provider.Path) (provider.Path, error) {
	return provider.Path{}, errBuild
}

// KernelPath returns route with the one path that the kernel would take.
func (p *Provider) KernelPath(context.Context, provider.Path, qos.Class) (provider.Path, error) {
	return provider.Path{}, errBuild
}

// QueueMemory returns how many bytes the queues of one connection lock on the named device.
func QueueMemory(string, verbs.QPConfig) (int64, error) { return 0, errBuild }

// HasRoCEDatagrams reports whether the libraries are new enough for datagrams on RoCE.
func HasRoCEDatagrams() bool { return false }
