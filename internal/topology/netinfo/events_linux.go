package netinfo

import (
	"errors"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	eventGroups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_RULE |
		unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE | 1<<(unix.RTNLGRP_IPV6_RULE-1)
	eventBuffer = 64 << 10
	// maxNeighbours bounds the hardware addresses that are remembered. It is several
	// times the size of the kernel's default table.
	maxNeighbours = 16384
)

// subscribeNetlink starts a goroutine that publishes the kernel's events. It uses one
// socket for all groups, to keep the events in order. Package netlink's own
// subscriptions cannot do that.
func subscribeNetlink(publish func(verbs.Change)) (unsubscribe func(), err error) {
	fd, err := openNetlink(unix.SOCK_NONBLOCK)
	if err != nil {
		return nil, err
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
		t.readLoop(socket)
	}()
	return func() {
		socket.Close()
		<-done
	}, nil
}

// A tracker turns the kernel's messages into changes. It remembers the links and
// neighbours, so that it can drop the many messages that change nothing.
type tracker struct {
	publish    func(verbs.Change)
	links      map[int]*link
	neighbours map[neighbour]string // the hardware address, or "" after a failure
}

// load replaces what t remembers with the kernel's current state, if it can read that.
func (t *tracker) load() error {
	ls, err := netlinkLinks()
	if err != nil {
		return err
	}
	t.links = make(map[int]*link, len(ls))
	for _, l := range ls {
		t.links[l.index] = l
	}
	t.neighbours = make(map[neighbour]string)
	known, _ := readNeighbours()
	for _, n := range known[:min(len(known), maxNeighbours)] {
		t.neighbours[n.neighbour] = string(n.linkAddr)
	}
	return nil
}

// readLoop handles messages until the socket is closed.
func (t *tracker) readLoop(socket *os.File) {
	buf := make([]byte, eventBuffer)
	for {
		n, err := socket.Read(buf)
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		messages, parseErr := syscall.ParseNetlinkMessage(buf[:n])
		if err != nil || parseErr != nil {
			// Messages have been lost, so start again from the current state.
			discardQueued(socket, buf)
			_ = t.load() // if it fails, the next message about each link corrects what is remembered
			publishAll(t.publish)
			continue
		}
		for _, m := range messages {
			t.handle(m)
		}
	}
}

// discardQueued drops the messages from before an overflow. They are older than the
// state that is about to be loaded, and would overwrite it.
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
		t.handleLink(m.Data, kind == unix.RTM_DELLINK)
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		t.handleAddress(m, kind == unix.RTM_DELADDR)
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		t.handleNeighbour(m, kind == unix.RTM_DELNEIGH)
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE, unix.RTM_NEWRULE, unix.RTM_DELRULE:
		t.publish(verbs.Change{Kind: verbs.PathChanged})
	}
}

func (t *tracker) linkName(index int) string {
	if l := t.links[index]; l != nil {
		return l.name
	}
	return ""
}

func (t *tracker) handleLink(data []byte, deleted bool) {
	// Skip the messages of other families, in which a bridge announces its members.
	if len(data) < unix.SizeofIfInfomsg || data[0] != unix.AF_UNSPEC {
		return
	}
	raw, err := netlink.LinkDeserialize(nil, data)
	if err != nil {
		t.publish(verbs.Change{Kind: verbs.LinkChanged})
		return
	}
	current := toLink(raw)
	old := t.links[current.index]
	t.links[current.index] = current
	if deleted {
		delete(t.links, current.index)
		current = nil
	}
	publishLinkChange(old, current, t.publish)
}

func (t *tracker) handleAddress(m syscall.NetlinkMessage, deleted bool) {
	if len(m.Data) < unix.SizeofIfAddrmsg {
		return
	}
	header := nl.DeserializeIfAddrmsg(m.Data)
	if !deleted && !bindable(int(header.Flags)) {
		return
	}
	c := verbs.Change{Kind: verbs.AddressChanged, Interface: t.linkName(int(header.Index)), Down: deleted}
	attrs, _ := syscall.ParseNetlinkRouteAttr(&m) // without them the change is for any address
	for _, a := range attrs {
		// On a point-to-point link, IFA_ADDRESS is the other end's, so IFA_LOCAL wins.
		if a.Attr.Type == unix.IFA_LOCAL || (a.Attr.Type == unix.IFA_ADDRESS && !c.Addr.IsValid()) {
			c.Addr = toAddr(a.Value)
		}
	}
	if c.Addr.Is6() && c.Addr.IsLinkLocalUnicast() {
		c.Addr = c.Addr.WithZone(c.Interface)
	}
	t.publish(c)
}

// handleNeighbour reports a neighbour that stopped answering, or whose hardware
// address changed. It does not report one that was only found, confirmed or removed.
func (t *tracker) handleNeighbour(m syscall.NetlinkMessage, deleted bool) {
	data := m.Data
	if len(data) < unix.SizeofNdMsg || (data[0] != unix.AF_INET && data[0] != unix.AF_INET6) {
		return
	}
	n, err := netlink.NeighDeserialize(data)
	if err != nil {
		return
	}
	key := neighbour{n.LinkIndex, toAddr(n.IP)}
	c := verbs.Change{Kind: verbs.NeighbourChanged, Interface: t.linkName(key.link), Addr: key.addr}
	oldAddr, known := t.neighbours[key]
	newAddr := string(n.HardwareAddr)
	failed := n.State&unix.NUD_FAILED != 0
	switch {
	case deleted:
		delete(t.neighbours, key)
		return
	case failed && m.Header.Pid != 0:
		// An entry that a program removes is first marked as failed, in a message
		// that carries the program's netlink port ID.
		return
	case failed:
		c.Down = true
		newAddr = ""
	case newAddr == "": // the address is not resolved yet
		return
	}
	if !known && len(t.neighbours) >= maxNeighbours {
		clear(t.neighbours)
	}
	t.neighbours[key] = newAddr
	if (known && oldAddr != newAddr) || (!known && c.Down) {
		t.publish(c)
	}
}
