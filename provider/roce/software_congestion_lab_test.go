//go:build lab && linux

package roce_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabSoftwareNotificationOnTheWire(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	lab.Host.Run(t, "ip link set lo gso_max_segs 1") // Otherwise the capture has whole batches.
	file := lab.Quote(filepath.Join(lab.Dir(t), "cnp.pcap"))
	tcpdump := lab.Host.Start(t, "exec tcpdump -i lo -Z root --immediate-mode -c 1 -w %s 'udp[8] = 0x81'", file)
	tcpdump.WaitFor("listening on")
	a := newAdapter(t, int(softib.CongestionExperienced))
	a.write(adapterMTU)
	tcpdump.Wait()
	fields := lab.Host.Run(t, "tshark -n -r %s -T fields -e udp.length -e infiniband.bth.opcode -e infiniband.bth.m "+
		"-e infiniband.bth.p_key -e infiniband.reserved -e infiniband.bth.destqp -e infiniband.bth.psn -e _ws.malformed "+
		"2>/dev/null", file)
	// tshark 4.0 takes the byte with BECN for a reserved one.
	require.Equal(t, []string{"40", "129", "0", "65535", "40", "0x000118", "0"}, strings.Fields(fields))
}

// rxe knows no CNP, and some of its versions crash on one.
func TestLabSoftwareDoesNotNotifyRXE(t *testing.T) {
	if runIfEchoer(t) {
		return
	}
	guest := lab.Guest(t, 1)
	e := startEchoer(t, guest, 0)
	lab.Host.Run(t, "nft %s", lab.Quote(fmt.Sprintf("add table ip marks; "+
		"add chain ip marks in { type filter hook input priority 0; }; "+
		"add rule ip marks in ip saddr %v udp dport 4791 ip ecn set ce counter", guest.Addr(rail))))
	t.Cleanup(func() { lab.Host.Run(t, "nft delete table ip marks") })

	s, p := onHost(t, softib.Config{})
	c := dialAddr(t, s, e.addr)
	requireEcho(t, c, 1<<20)
	require.LessOrEqual(t, c.Stats().Window, 128<<10)
	require.NoError(t, c.Close())
	l := s.Listener(t)
	client := rstreamClient(t, l, shortRun)
	runAgainstRstream(t, conntest.Accept(t, l), shortRun, shortRun.Server, client)
	require.NotContains(t, lab.Host.Run(t, "nft list table ip marks"), "packets 0 ")
	require.Zero(t, p.Counters().CongestionNotifications)
}
