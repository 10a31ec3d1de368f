package netinfo

import (
	"errors"
	"net/netip"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// exactChanges means that a subscription hears of every change as it happens.
const exactChanges = true

const (
	eventGroups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_RULE |
		unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE | 1<<(unix.RTNLGRP_IPV6_RULE-1)
	eventBuffer = 64 << 10
	// maxNeighbours bounds the link addresses remembered, at several times the
	// size of the kernel's default table.
	maxNeighbours = 16384
)

// subscribe uses one socket for all groups, which keeps events in order and
// which package netlink's own subscriptions cannot do.
func subscribe(publish func(verbs.Change)) (unsubscribe func(), err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: eventGroups}); err != nil {
		socket.Close()
		return nil, os.NewSyscallError("bind", err)
	}
	t := &tracker{publish: publish}
	if err := t.load(); err != nil {
		socket.Close()
		return nil, err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		t.follow(socket)
	}()
	return func() {
		socket.Close()
		<-done
	}, nil
}

// A tracker turns the kernel's messages into changes. It remembers enough to
// drop the many messages that change nothing.
type tracker struct {
	publish    func(verbs.Change)
	links      map[int]*link
	neighbours map[neighbour]string
}

type neighbour struct {
	link int
	addr netip.Addr
}

func (t *tracker) load() error {
	ls, err := readLinks()
	t.links = make(map[int]*link, len(ls))
	for _, l := range ls {
		t.links[l.index] = l
	}
	t.neighbours = make(map[neighbour]string)
	known, _ := dump(func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_ALL) })
	for _, n := range known[:min(len(known), maxNeighbours)] {
		if len(n.HardwareAddr) > 0 {
			t.neighbours[neighbour{n.LinkIndex, toAddr(n.IP)}] = string(n.HardwareAddr)
		}
	}
	return err
}

func (t *tracker) follow(socket *os.File) {
	buf := make([]byte, eventBuffer)
	for {
		n, err := socket.Read(buf)
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		messages, parseErr := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil || parseErr != nil {
			discardQueued(socket, buf)
			_ = t.load() // without it, the next message about a link reports a new device
			publishAll(t.publish)
			continue
		}
		for _, m := range messages {
			t.handle(m)
		}
	}
}

// discardQueued drops the messages from before an overflow, which would undo
// what is about to be loaded.
func discardQueued(socket *os.File, buf []byte) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { // it fails only once the socket is closed
		for range 1 << 16 {
			if _, err := unix.Read(int(fd), buf); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
		}
	})
}

func (t *tracker) handle(m syscall.NetlinkMessage) {
	switch kind := m.Header.Type; kind {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		t.link(m.Data, kind == unix.RTM_DELLINK)
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		t.address(m, kind == unix.RTM_DELADDR)
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		t.neighbour(m, kind == unix.RTM_DELNEIGH)
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE, unix.RTM_NEWRULE, unix.RTM_DELRULE:
		t.publish(verbs.Change{Kind: verbs.PathChanged})
	}
}

func (t *tracker) name(index int) string {
	if l := t.links[index]; l != nil {
		return l.name
	}
	return ""
}

func (t *tracker) link(data []byte, deleted bool) {
	// A bridge announces its members under a family of its own.
	if len(data) < unix.SizeofIfInfomsg || data[0] != unix.AF_UNSPEC {
		return
	}
	raw, err := netlink.LinkDeserialize(nil, data)
	if err != nil {
		t.publish(verbs.Change{Kind: verbs.LinkChanged})
		return
	}
	is := toLink(raw)
	was := t.links[is.index]
	t.links[is.index] = is
	if deleted {
		delete(t.links, is.index)
		is = nil
	}
	linkChanges(was, is, t.publish)
}

func (t *tracker) address(m syscall.NetlinkMessage, deleted bool) {
	if len(m.Data) < unix.SizeofIfAddrmsg {
		return
	}
	header := nl.DeserializeIfAddrmsg(m.Data)
	if !deleted && !bindable(int(header.Flags)) {
		return
	}
	c := verbs.Change{Kind: verbs.AddressChanged, Interface: t.name(int(header.Index)), Down: deleted}
	attrs, _ := syscall.ParseNetlinkRouteAttr(&m) // without them the change is for any address
	for _, a := range attrs {
		// On a point-to-point link, IFA_ADDRESS is the other end's.
		if a.Attr.Type == unix.IFA_LOCAL || a.Attr.Type == unix.IFA_ADDRESS && !c.Addr.IsValid() {
			c.Addr = toAddr(a.Value)
		}
	}
	if c.Addr.Is6() && c.Addr.IsLinkLocalUnicast() {
		c.Addr = c.Addr.WithZone(c.Interface)
	}
	t.publish(c)
}

// neighbour reports a neighbour that stopped answering or moved, and not one
// that was merely found, confirmed or forgotten.
func (t *tracker) neighbour(m syscall.NetlinkMessage, deleted bool) {
	data := m.Data
	if len(data) < unix.SizeofNdMsg || data[0] != unix.AF_INET && data[0] != unix.AF_INET6 {
		return
	}
	n, err := netlink.NeighDeserialize(data)
	if err != nil {
		return
	}
	key := neighbour{n.LinkIndex, toAddr(n.IP)}
	c := verbs.Change{Kind: verbs.NeighbourChanged, Interface: t.name(key.link), Addr: key.addr}
	was, known := t.neighbours[key]
	is := string(n.HardwareAddr)
	// An entry that a program removes is first marked as failed, in its name.
	switch failed := n.State&unix.NUD_FAILED != 0; {
	case deleted:
		delete(t.neighbours, key)
		return
	case failed && m.Header.Pid != 0, !failed && is == "":
		return
	case failed:
		c.Down, is = true, ""
	}
	if !known && len(t.neighbours) >= maxNeighbours {
		clear(t.neighbours)
	}
	t.neighbours[key] = is
	if known && was != is || !known && c.Down {
		t.publish(c)
	}
}
