//go:build !linux

package netinfo

import (
	"errors"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// NetlinkError returns nil, because only Linux has netlink.
func NetlinkError() error { return nil }

func readLinks() (links, error) { return portableLinks() }

func lookUp(local, remote netip.Addr, via *link) (route, error) {
	return portableLookUp(local, remote, via)
}

func isRoutedToSelf(netip.Addr) (bool, error) { return false, nil }

func readNeighbours() ([]neighbourEntry, error) { return nil, nil }

func readSetting(sysctl) int { return 0 }

func nextHops(flow) ([]hop, error) { return nil, errors.ErrUnsupported }

func inspect(*link) hardware { return hardware{} }

// Pin checks that path still exists, and returns [verbs.ErrStalePath] if not.
// On these systems the source address alone chooses the interface.
func Pin(_ uintptr, path provider.Path) error {
	_, err := Detour(path)
	return err
}

func subscribe(publish func(verbs.Change)) (unsubscribe func(), prompt bool, err error) {
	unsubscribe, err = poll(publish)
	return unsubscribe, false, err
}
