//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file has what only the domains need that are made before any connection.

// OpenDomain implements verbs.Provider.
func (p *Provider) OpenDomain(ctx context.Context, name string) (verbs.OpenedDomain, error) {
	d, err := p.acquireDeviceNamed(ctx, name)
	if err != nil {
		return verbs.OpenedDomain{}, err
	}
	defer d.release()
	m, err := d.acquireDomain(nil)
	if err != nil {
		return verbs.OpenedDomain{}, err
	}
	defer m.release()
	// A region keeps the domain, and unlike a reference it does not hold up the device's removal.
	anchor, err := m.Alloc(1, verbs.LocalWrite)
	if err != nil {
		return verbs.OpenedDomain{}, err
	}
	return verbs.OpenedDomain{Domain: m, Close: anchor.Close}, nil
}

// acquireDeviceNamed returns a reference to a device. librdmacm can open one only by an address.
func (p *Provider) acquireDeviceNamed(ctx context.Context, name string) (*device, error) {
	devices, err := p.Devices()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(devices, func(d provider.Device) bool { return d.Name == name && len(d.Addrs) > 0 })
	if i < 0 {
		return nil, fmt.Errorf("%w: no %s device named %q has an IP address", verbs.ErrNoDevice, titles[p.network], name)
	}
	ports, err := p.ports()
	if err != nil {
		return nil, err
	}
	addr := devices[i].Addrs[0]
	port, _, err := p.portOf(ctx, ports, addr)
	if err != nil {
		return nil, err
	}
	return acquireDeviceContext(ctx, port, addr)
}

// Removed implements verbs.DeviceDomain.
func (m *domain) Removed() bool { return m.dev.removed() }

// RegisterDMABuf implements verbs.DeviceDomain.
func (m *domain) RegisterDMABuf(buf []byte, fd, offset int, access verbs.Access) (*verbs.Region, error) {
	if !ffi.HasRegDMABuf() {
		return nil, fmt.Errorf("a dmabuf needs rdma-core 34 or later: %w", errors.ErrUnsupported)
	}
	return m.addRegion(buf, false, func(r *region) (uint64, error) {
		addr := uint64(ffi.AddressOf(&buf[0]))
		mr, errno := ffi.RegDMABuf(m.pd, fd, offset, len(buf), addr, accessFlags(access))
		switch errno {
		case 0:
			r.mr = mr
			return addr, nil
		case syscall.EOPNOTSUPP, syscall.EPROTONOSUPPORT:
			return 0, fmt.Errorf("the driver of %s cannot register a dmabuf: %w", m.dev.name, errors.ErrUnsupported)
		}
		return 0, m.dev.callError("ibv_reg_dmabuf_mr", errno)
	})
}
