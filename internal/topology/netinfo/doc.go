// Package netinfo tells the Ethernet providers about this host's network: its
// interfaces and the hardware beneath them, the routes to a peer, and changes to
// either. On Linux it asks netlink. Elsewhere, and where netlink is denied, it knows
// only names, addresses and the source address that a socket gets.
//
// An error matches verbs.ErrUnreachable or verbs.ErrNoDevice only if the system said
// so. Any other error means that it could not be asked, and wraps the reason.
//
// It assumes that the whole process is in one network namespace.
//
// # Files
//
//   - link.go lists the interfaces, which Linux calls links.
//   - route.go finds the routes to a peer, and describes them as paths.
//   - stack.go follows VLANs, bonds and bridges down to physical ports, and
//     hardware_linux.go asks those ports' drivers.
//   - end.go finds the ports that a path may cross at this host, from the facts in
//     host.go and host_linux.go. arp.go has Linux's rules for ARP, and fixes.go the
//     changes of settings that keep ports apart. command.go writes those as commands.
//   - cache.go keeps recent links and routes.
//   - watch.go passes changes to watchers. events_linux.go reads them from netlink,
//     and poll.go finds them without it.
//   - system_linux.go and system_other.go choose how to ask. links_linux.go and
//     route_linux.go ask netlink, and ioctl_linux.go and portable.go do without it.
//
// # Goroutines and locks
//
// The caches and the subscription to changes are shared by the whole process. One
// goroutine runs the subscription while there is any watcher, and calls the watchers.
//
// hub.setupMu is taken before hub.mu. A cache's own lock may be taken under either,
// and is not held during a query.
package netinfo
