//go:build lab

package lab_test

import (
	"bufio"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabProcesses(t *testing.T) {
	for _, m := range []lab.Machine{lab.Host, lab.Namespace(t), lab.Guest(t, 1)} {
		out, err := m.Try(t, "echo %s; printf tail >&2; exit 3", lab.Quote("it's $x"))
		require.ErrorIs(t, err, lab.ExitStatus(3))
		require.Equal(t, "it's $x\ntail", out)

		p := m.Start(t, "read -r word; echo got $word; sleep 600")
		p.Send("this")
		require.Equal(t, "this", p.WaitFor(`got (\w+)`)[1])
		require.ErrorIs(t, p.Exit(time.Millisecond), os.ErrDeadlineExceeded)
		p.Kill()
		require.ErrorIs(t, p.Exit(time.Second), lab.ExitStatus(128+9))
	}
}

func TestLabInGuest(t *testing.T) {
	if !lab.InGuest(t, 1, lab.Unprivileged(8<<20), lab.ObjectLimit(lab.RXE1, 12)) {
		return
	}
	read := func(name string) string {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		return strings.TrimSpace(string(text))
	}
	require.Equal(t, 65534, os.Getuid())
	require.Regexp(t, `locked memory +8388608 `, read("/proc/self/limits"))
	require.Contains(t, read("/sys/fs/cgroup"+strings.TrimPrefix(read("/proc/self/cgroup"), "0::")+"/rdma.max"), "hca_object=12")

	require.NotEqual(t, lab.Port(t), lab.Port(t))
	dir := lab.Dir(t)
	lab.Host.Run(t, "echo hello >%s/note", dir)
	require.Equal(t, "hello", read(dir+"/note"))

	restore := lab.Guest(t, 1).RemoveDevice(t, lab.RXE2)
	require.NoDirExists(t, "/sys/class/infiniband/rxe2/")
	restore()
	require.DirExists(t, "/sys/class/infiniband/rxe2/")
}

// echo serves UDP until its input ends.
func echo(t *testing.T) {
	c, err := net.ListenPacket("udp", os.Getenv("ADDR"))
	require.NoError(t, err)
	defer c.Close()
	go func() {
		for buf := make([]byte, 9000); ; {
			n, from, err := c.ReadFrom(buf)
			if err != nil {
				return
			}
			_, _ = c.WriteTo(buf[:n], from)
		}
	}()
	fmt.Println("listening")
	_, _ = bufio.NewReader(os.Stdin).ReadString('\n')
}

func TestLabFaults(t *testing.T) {
	if lab.Role() == "echo" {
		echo(t)
		return
	}
	const rail = lab.RXE2
	serve := func(t *testing.T, m lab.Machine) (answered func(size int, limit time.Duration) bool) {
		addr := netip.AddrPortFrom(m.Addr(rail), lab.Port(t))
		server := m.Spawn(t, "echo", lab.Env("ADDR", addr))
		server.WaitFor("listening")
		t.Cleanup(func() { server.CloseInput(); server.Wait() })
		return func(size int, limit time.Duration) bool {
			c, err := net.Dial("udp", addr.String())
			require.NoError(t, err)
			defer c.Close()
			require.NoError(t, c.SetDeadline(time.Now().Add(limit)))
			_, _ = c.Write(make([]byte, size))
			_, err = c.Read(make([]byte, size))
			return err == nil
		}
	}
	const moment = 100 * time.Millisecond

	t.Run("Namespace", func(t *testing.T) {
		m := lab.Namespace(t)
		answered := serve(t, m)
		require.True(t, answered(4000, lab.Patience))
		for _, fault := range []func(testing.TB, lab.Rail) func(){m.Cut, m.CutInbound, m.CutOutbound, m.LinkDown} {
			restore := fault(t, rail)
			require.False(t, answered(1, moment))
			restore()
			require.Eventually(t, func() bool { return answered(1, moment) }, lab.Patience, time.Millisecond)
		}

		restore, lost := rail.Lose(t, 30), 0
		for range 60 {
			if !answered(1, 10*time.Millisecond) {
				lost++
			}
		}
		restore()
		require.InDelta(t, 31, lost, 24, "30% each way loses about half")

		m.Limit(t, rail, 8e6)
		began := time.Now()
		for range 30 {
			require.True(t, answered(4000, lab.Patience))
		}
		require.Greater(t, time.Since(began), moment)

		m.SetMTU(t, rail, 1500)
		require.True(t, answered(1400, lab.Patience))
		require.False(t, answered(4000, moment))
	})

	t.Run("Guest", func(t *testing.T) {
		m := lab.Guest(t, 1)
		answered := serve(t, m)
		m.Delay(t, rail, 3*moment)
		began := time.Now()
		require.True(t, answered(1, lab.Patience))
		require.GreaterOrEqual(t, time.Since(began), 3*moment)

		rail.SetMTU(t, 1500)
		require.Regexp(t, `active_mtu:\s+1024`, m.Run(t, "ibv_devinfo -d %s", rail.Device()))
	})
}

func TestLabCapture(t *testing.T) {
	server, client := lab.Guest(t, 1), lab.Guest(t, 2)
	addr, port := server.Addr6(lab.RXE1), lab.Port(t)
	capture := server.Capture(t, lab.RXE1)
	rping := server.Start(t, "rping -s -a %v -p %d -C 3", addr, port)
	server.WaitListening(t, port)
	client.Run(t, "rping -c -a %v -p %d -C 3", addr, port)
	rping.Wait()
	// A header that promises a MAD, and no more.
	lab.Host.Run(t, `printf '\x64\0\xff\xff\0\0\0\1\0\0\0\0\x80\1' >/dev/udp/%v/4791`, addr)
	require.Eventually(t, func() bool { // until then the packet waits in the kernel
		return strings.Contains(lab.Host.Run(t, "ip neighbour show %v", addr), "lladdr")
	}, lab.Patience, 10*time.Millisecond)

	require.Empty(t, capture.Malformed(addr))
	require.Len(t, capture.Malformed(lab.Host.Addr6(lab.RXE1)), 1)
	const readRequest = "infiniband.bth.opcode == 12"
	require.Equal(t, []string{addr.String(), "64"}, capture.Fields(readRequest, "ipv6.src", "infiniband.reth.dmalen")[0])
	require.GreaterOrEqual(t, capture.Count(readRequest), 3)
}
