package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/cabling"
	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A portFabric is a Fabric that can do without IP addresses.
type portFabric interface {
	// PathsToPort returns the paths from the ports of devices to another port.
	PathsToPort(
		ctx context.Context, devices []provider.Device, to verbs.PortAddr, class qos.Class,
	) ([]provider.Path, error)
}

// PathsToPort implements verbs.PortLister. It opens no connection, so unlike Paths it needs no
// access to the verbs devices.
func (p *Provider) PathsToPort(ctx context.Context, to verbs.PortAddr, class qos.Class) ([]provider.Path, error) {
	if errBuild != nil {
		return nil, errBuild
	}
	fabric, ok := p.fabric.(portFabric)
	if !ok {
		return nil, fmt.Errorf("%s has no subnet administrator: %w", titles[p.network], errors.ErrUnsupported)
	}
	listing, err := host.sysfs.List()
	if err != nil {
		return nil, err
	}
	ports, err := portsOn(listing, p.network)
	if err != nil {
		return nil, err
	}
	devices, err := host.matchLinks(ports, nil, time.Time{}) // without interfaces, each port is listed once
	if err != nil {
		return nil, err
	}
	paths, err := fabric.PathsToPort(ctx, devices, to, class)
	var attachment pci.Attachment
	for i := range paths {
		paths[i].Provider = p
		if i == 0 || paths[i].Device != paths[i-1].Device {
			attachment = host.sysfs.Attachment(paths[i].Device)
		}
		cabling.AddAdapter(&paths[i], attachment)
	}
	return paths, err
}
