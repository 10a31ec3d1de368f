//go:build lab

package conn_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// eachDatagramBackend runs test for software RoCE and for rxe.
func eachDatagramBackend(t *testing.T, test func(t *testing.T, b labBackend, here lab.Machine)) {
	for _, b := range []labBackend{labSoftwareRoCE, labRXE} {
		t.Run(b.name, func(t *testing.T) {
			if here, ok := b.enter(t); ok {
				test(t, b, here)
			}
		})
	}
}

func (b labBackend) listenPacket(t *testing.T, addr netip.Addr, port uint16, timeout time.Duration, cfg conn.PacketConfig) *packetEnd {
	t.Helper()
	lc := conn.ListenConfig{Backend: b.backend, FailureTimeout: timeout, Packet: cfg}
	return listenPacket(t, lc, "roce", netip.AddrPortFrom(addr, port).String())
}

// udaddy's client sends its messages and then expects as many, and its server
// does the reverse. Their contents are arbitrary.
const udaddyCount, udaddySize = 10, 1000

// udaddyPort cannot be changed.
const udaddyPort = 7174

func readFromUdaddy(t *testing.T, c *conn.PacketConn) (from net.Addr) {
	t.Helper()
	require.NoError(t, c.SetReadDeadline(time.Now().Add(packetWaitLimit)))
	for range udaddyCount {
		n, addr, err := c.ReadFrom(make([]byte, 2*udaddySize))
		require.NoError(t, err)
		require.Equal(t, udaddySize, n)
		from = addr
	}
	return from
}

func writeToUdaddy(t *testing.T, c *conn.PacketConn, to net.Addr) {
	t.Helper()
	for range udaddyCount {
		_, err := c.WriteTo(make([]byte, udaddySize), to)
		require.NoError(t, err)
	}
}

func TestLabUdaddy(t *testing.T) {
	eachDatagramBackend(t, func(t *testing.T, b labBackend, here lab.Machine) {
		guest := lab.Guest(t, 1)
		start := func(t *testing.T, flag string, addr netip.Addr) *lab.Process {
			return guest.Start(t, "stdbuf -oL udaddy -f ip %s %v -C %d -S %d", flag, addr, udaddyCount, udaddySize)
		}
		finish := func(t *testing.T, peer *lab.Process) { require.Contains(t, peer.Wait(), "data transfers complete") }
		capture := guest.Capture(t, b.rail)
		// Connected mode is on for IPv6, and must make no difference to udaddy.
		for name, run := range map[string]struct {
			family labFamily
			cfg    conn.PacketConfig
		}{"IPv4": {lab.Machine.Addr, conn.PacketConfig{}}, "IPv6": {lab.Machine.Addr6, connectOrFail}} {
			ours, theirs := run.family(here, b.rail), run.family(guest, b.rail)
			t.Run(name+"Server", func(t *testing.T) {
				c := b.listenPacket(t, ours, udaddyPort, lab.Patience, run.cfg)
				peer := start(t, "-s", ours)
				from := readFromUdaddy(t, c.PacketConn)
				require.Equal(t, netip.AddrPortFrom(theirs, 0), from.(*conn.PacketAddr).AddrPort())
				writeToUdaddy(t, c.PacketConn, from)
				finish(t, peer)
			})
			t.Run(name+"Client", func(t *testing.T) {
				peer := start(t, "-b", theirs)
				d := conn.Dialer{Backend: b.backend, FailureTimeout: lab.Patience, Packet: run.cfg}
				var (
					c   *conn.PacketConn
					err error
				)
				require.Eventually(t, func() bool { // udaddy does not say when it listens
					c, err = d.DialPacket(t.Context(), "roce", netip.AddrPortFrom(theirs, udaddyPort).String())
					return !errors.Is(err, conn.ErrNoListener)
				}, packetWaitLimit, 200*time.Millisecond)
				require.NoError(t, err)
				defer c.Close()
				require.NoError(t, c.SetProbing(c.RemoteAddr(), false))
				writeToUdaddy(t, c, c.RemoteAddr())
				require.Equal(t, c.RemoteAddr().String(), readFromUdaddy(t, c).String())
				finish(t, peer)
			})
		}
		require.Empty(t, capture.Malformed(here.Addr(b.rail)))
	})
}

// The sender is on each back end in turn, and the receiver on rxe in guest 1.
func TestLabPacketRestart(t *testing.T) {
	if lab.Role() == "receiver" {
		addr := netip.MustParseAddrPort(os.Getenv("ADDR"))
		fmt.Println("ready")
		bufio.NewScanner(os.Stdin).Scan()
		e := labRXE.listenPacket(t, addr.Addr(), addr.Port(), 0, conn.PacketConfig{})
		start := time.Now()
		e.awaitSteady(start.Add(packetWaitLimit))
		fmt.Println("received after", time.Since(start))
		e.drain(false)
		select {} // until it is killed
	}
	eachDatagramBackend(t, func(t *testing.T, b labBackend, here lab.Machine) {
		guest := lab.Guest(t, 1)
		addr := netip.AddrPortFrom(guest.Addr(b.rail), lab.Port(t))
		capture := guest.Capture(t, b.rail)
		a := b.listenPacket(t, here.Addr(b.rail), 0, packetTimeout, conn.PacketConfig{})
		sender := a.sendSteadily(net.UDPAddrFromAddrPort(addr), 5*steadyGap)
		// The second starts as soon as the first is dead, as under a supervisor.
		var receivers [2]*lab.Process
		for i := range receivers {
			receivers[i] = guest.Spawn(t, "receiver", lab.Env("ADDR", addr))
			receivers[i].WaitFor("ready")
		}
		for _, receiver := range receivers {
			receiver.Send("start")
			took, err := time.ParseDuration(receiver.WaitFor(`received after (\S+)`)[1])
			require.NoError(t, err)
			t.Logf("delivery began %v after the port was bound", took)
			require.Less(t, took, packetTimeout)
			receiver.Kill()
			require.ErrorAs(t, receiver.Exit(packetWaitLimit), new(lab.ExitStatus))
		}
		require.Eventually(t, func() bool { return errors.Is(sender.err(), conn.ErrNoListener) }, packetTimeout, steadyGap)
		sender.stop()
		require.EqualValues(t, 1, a.Stats().Changes)

		// Apart from SIDR, which goes to queue pair 1, every packet is an application message.
		rows := capture.Fields(lab.From(here.Addr(b.rail))+" && infiniband && infiniband.bth.destqp != 1", "infiniband.bth.destqp", "udp.payload")
		queuePairs := map[string]bool{}
		for _, row := range rows {
			queuePairs[row[0]] = true
			// The transport headers and immediate data come before it, and the ICRC after.
			require.Regexp(t, fmt.Sprintf("^.{48}%x.{4}.{8}$", steadyTag), row[1])
		}
		require.Len(t, queuePairs, 2)
		require.EqualValues(t, a.Stats().Sent, len(rows))
	})
}

// exhaustCgroup takes all the RDMA objects that the process's cgroup still allows.
func exhaustCgroup(t *testing.T, from, to netip.Addr) (release func()) {
	p := verbsProvider(roce.Adapters())
	path, err := p.Route(t.Context(), verbs.Query{Local: from, Remote: netip.AddrPortFrom(to, 1)})
	require.NoError(t, err)
	var held []func() error
	qp, err := p.NewQP(t.Context(), path, verbs.QPConfig{})
	require.NoError(t, err)
	for err == nil {
		var r *verbs.Region
		r, err = qp.Domain().Alloc(1, verbs.LocalWrite)
		if err == nil {
			held = append(held, r.Close)
		}
	}
	require.ErrorIs(t, err, conn.ErrNoQueuePairs)
	return func() {
		for _, free := range append(held, qp.Close) {
			require.NoError(t, free())
		}
	}
}

func labPolicy(policy conn.ConnectPolicy) conn.PacketConfig {
	return conn.PacketConfig{Connect: policy, MaxBackoff: time.Second}
}

// A labSender is an end that a test can drive, here or in a guest.
type labSender interface {
	// write returns the outcome of sending size bytes.
	write(to string, size int) string
	// state returns the mode of a peer, and whether there has been a shortage.
	state(peer string) string
}

func (e *packetEnd) write(to string, size int) string {
	_, err := e.WriteTo(conntest.Bytes(0, size), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(to)))
	switch {
	case err == nil:
		return "sent"
	case errors.Is(err, conn.ErrNoQueuePairs):
		return "shortage"
	case errors.As(err, new(*conn.SizeError)):
		return "too long"
	default:
		return err.Error()
	}
}

func (e *packetEnd) state(peer string) string {
	info, _ := e.Peer(net.UDPAddrFromAddrPort(netip.MustParseAddrPort(peer)))
	return fmt.Sprint(info.Mode, " ", e.Stats().Shortages > 0)
}

func awaitState(t *testing.T, s labSender, peer, want string) {
	t.Helper()
	for end := time.Now().Add(packetWaitLimit); s.state(peer) != want; time.Sleep(100 * time.Millisecond) {
		require.True(t, time.Now().Before(end), "the state never became %q", want)
	}
}

// A limitedEnd is a PacketConn in a guest's rdma cgroup.
type limitedEnd struct{ *lab.Process }

func (l limitedEnd) ask(command string, peer string, n int) string {
	l.Send(fmt.Sprint(command, " ", peer, " ", n))
	return l.WaitFor(`answer: (.*)`)[1]
}

func (l limitedEnd) write(to string, size int) string { return l.ask("write", to, size) }
func (l limitedEnd) state(peer string) string         { return l.ask("state", peer, 0) }

// serveCommands runs in the guest, and carries out the commands of a limitedEnd.
func serveCommands(t *testing.T, own netip.Addr) {
	var (
		e       *packetEnd
		release func()
	)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		words, answer := strings.Fields(lines.Text()), "done"
		n, err := strconv.Atoi(words[2])
		require.NoError(t, err)
		switch peer := words[1]; words[0] {
		case "open":
			e = labRXE.listenPacket(t, own, 0, lab.Patience, labPolicy(conn.ConnectPolicy(n)))
			release = exhaustCgroup(t, own, netip.MustParseAddrPort(peer).Addr())
			answer = e.LocalAddr().String()
		case "release":
			release()
		case "write":
			answer = e.write(peer, n)
		case "state":
			answer = e.state(peer)
		case "expect":
			require.Equal(t, peer, e.expect(conntest.Bytes(0, n)).String())
		case "close":
			require.NoError(t, e.Close())
		}
		fmt.Println("answer:", answer)
	}
}

// Software RoCE on the host talks to rxe in a cgroup that allows no more RDMA objects.
func TestLabPacketExhaustion(t *testing.T) {
	guest := lab.Guest(t, 1)
	if lab.Role() == "limited" {
		serveCommands(t, guest.Addr(lab.RXE1))
		return
	}
	limited := limitedEnd{guest.Spawn(t, "limited", lab.ObjectLimit(lab.RXE1, 32))}
	for _, policy := range []conn.ConnectPolicy{conn.ConnectOrFail, conn.FallBackAndStay, conn.FallBackAndRecover} {
		for _, short := range []string{"sender", "receiver"} {
			t.Logf("policy %d, with a shortage at the %s", policy, short)
			host := labSoftwareRoCE.listenPacket(t, lab.Host.Addr(lab.RXE1), 0, lab.Patience, labPolicy(policy))
			hostAddr := host.LocalAddr().String()
			guestAddr := limited.ask("open", hostAddr, int(policy))

			var sender labSender = limited
			to := hostAddr
			arrives := func(size int) { require.Equal(t, guestAddr, host.expect(conntest.Bytes(0, size)).String()) }
			if short == "receiver" {
				sender = host
				to = guestAddr
				arrives = func(size int) { limited.ask("expect", hostAddr, size) }
			}
			if policy == conn.ConnectOrFail {
				require.Equal(t, "shortage", sender.write(to, 100))
			} else {
				require.Equal(t, "sent", sender.write(to, 100))
				arrives(100)
				require.Equal(t, "too long", sender.write(to, maxMessage))
			}
			require.Equal(t, "datagram true", sender.state(to))
			awaitState(t, limited, hostAddr, "datagram true") // the guest sends its refusal before it counts the shortage

			limited.ask("release", hostAddr, 0)
			time.Sleep(1200 * time.Millisecond) // past MaxBackoff
			if policy == conn.FallBackAndRecover {
				awaitState(t, sender, to, "connected true")
			}
			if policy == conn.FallBackAndStay {
				require.Equal(t, "too long", sender.write(to, maxMessage))
			} else {
				require.Equal(t, "sent", sender.write(to, maxMessage))
				arrives(maxMessage)
			}
			limited.ask("close", hostAddr, 0)
			require.NoError(t, host.Close())
		}
	}
	limited.CloseInput()
	limited.Wait()
}

func TestLabPacketMTUs(t *testing.T) {
	guest := lab.Guest(t, 1)
	if lab.Role() == "narrow" {
		serveCommands(t, guest.Addr(lab.RXE1))
		return
	}
	guest.SetMTU(t, lab.RXE1, 1500)
	narrow := limitedEnd{guest.Spawn(t, "narrow", lab.ObjectLimit(lab.RXE1, 32), lab.Unprivileged(8<<20))}
	host := labSoftwareRoCE.listenPacket(t, lab.Host.Addr(lab.RXE1), 0, lab.Patience, conn.PacketConfig{})
	hostAddr := host.LocalAddr().String()
	guestAddr := narrow.ask("open", hostAddr, int(conn.NeverConnect))
	require.Equal(t, "too long", host.write(guestAddr, 1025))
	require.Equal(t, "sent", host.write(guestAddr, 1024))
	narrow.ask("expect", hostAddr, 1024)
	require.Equal(t, "too long", narrow.write(hostAddr, 1025))
	require.Equal(t, "sent", narrow.write(hostAddr, 1024))
	host.expect(conntest.Bytes(0, 1024))
}

func TestLabPacketWildcard(t *testing.T) {
	if !lab.InGuest(t, 1) {
		return
	}
	guest, lc := lab.Guest(t, 1), conn.ListenConfig{Backend: provider.Adapter, FailureTimeout: lab.Patience}
	_, err := lc.ListenPacket(context.Background(), "rdma", guest.Addr(lab.SIW).String()+":0")
	require.ErrorIs(t, err, errors.ErrUnsupported)

	// A wildcard serves the RoCE devices, and writes through the one that leads there.
	c := listenPacket(t, lc, "rdma", ":0")
	port := c.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	exchange := func(rail lab.Rail) {
		peer := labRXE.listenPacket(t, guest.Addr(rail), 0, lab.Patience, conn.PacketConfig{})
		from := c.reaches(peer, 100)
		require.Equal(t, netip.AddrPortFrom(guest.Addr(rail), port), from.AddrPort())
		peer.send([]byte("reply"), from)
		c.expect([]byte("reply"))
		require.NoError(t, peer.Close())
	}
	exchange(lab.RXE1)
	exchange(lab.RXE2)

	d, second := conn.Dialer{FailureTimeout: lab.Patience}, netip.AddrPortFrom(guest.Addr(lab.RXE2), port)
	start := time.Now()
	_, err = d.DialPacket(t.Context(), "rdma", fmt.Sprint("127.0.0.1:", port))
	require.ErrorIs(t, err, conn.ErrNoDevice)
	require.Less(t, time.Since(start), d.FailureTimeout/4, "rxe has port 4791 of every address, so trying again is no use")
	dialed, err := d.DialPacket(t.Context(), "rdma", second.String())
	require.NoError(t, err)
	defer dialed.Close()

	restore := guest.RemoveDevice(t, lab.RXE2)
	_, err = dialed.Read(nil)
	require.ErrorIs(t, err, conn.ErrDeviceRemoved)
	restore()
	require.Eventually(t, func() bool {
		return slices.ContainsFunc(c.Bindings(), func(a conn.Attempt) bool { return a.Addr == second && a.Err == nil })
	}, packetWaitLimit, 100*time.Millisecond)
	exchange(lab.RXE2)
}
