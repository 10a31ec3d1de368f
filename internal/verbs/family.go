package verbs

import "net/netip"

// A Family limits a dial or a listener to one version of IP. Its value is the suffix
// that it gives to a network's name, as in "tcp4" and "rdma6".
type Family string

// The families.
const (
	AnyFamily Family = ""
	IPv4      Family = "4"
	IPv6      Family = "6"
)

// Has reports whether addr is of the family. An IPv4-mapped address counts as IPv4.
func (f Family) Has(addr netip.Addr) bool {
	return f == AnyFamily || addr.Unmap().Is4() == (f == IPv4)
}

// Wildcard returns the address that stands for all of a host's addresses of the family.
func (f Family) Wildcard() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
