package lab

import (
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A Capture is the TCP and UDP packets on one machine's cable. The first query
// stops it. If the test fails, the file is kept and its name logged.
type Capture struct {
	tb      testing.TB
	file    string
	tcpdump *Process // nil once stopped
}

// Capture starts recording what the machine sends and receives on a rail.
func (m Machine) Capture(tb testing.TB, r Rail) *Capture {
	tb.Helper()
	r.segment(tb)
	c := &Capture{tb: tb, file: filepath.Join(Dir(tb), "capture.pcap")}
	tb.Cleanup(func() {
		if tb.Failed() {
			tb.Log("capture kept on the host as", Host.Run(tb, `f=$(mktemp --suffix=.pcap); cp %s $f; echo $f`, Quote(c.file)))
		}
	})
	c.tcpdump = Host.Start(tb, "exec tcpdump -i %s -Z root -U --immediate-mode -B 131072 -s %d -w %s tcp or udp",
		m.plug(tb, r), setting(tb, "LAB_MTU")+64, Quote(c.file))
	c.tcpdump.WaitFor("listening on")
	return c
}

// Stop ends the capture, checks that it missed nothing, and returns its file.
func (c *Capture) Stop() string {
	c.tb.Helper()
	if c.tcpdump == nil {
		return c.file
	}
	// tcpdump does not write what is still queued when it is told to stop.
	// Packets that came before its filter was in place count as received for ever,
	// so a difference that has stopped changing also counts as done.
	const still = 2 * time.Second
	for last, since := 0, time.Now(); ; time.Sleep(20 * time.Millisecond) {
		c.tcpdump.Signal("USR1")
		counts := c.tcpdump.WaitFor(`(\d+) packets? captured, (\d+) packets? received by filter, (\d+) packets? dropped`)
		require.Equal(c.tb, "0", counts[3], "packets that the capture missed")
		received, _ := strconv.Atoi(counts[2])
		captured, _ := strconv.Atoi(counts[1])
		if behind := received - captured; behind != last {
			last, since = behind, time.Now()
		}
		if last == 0 || time.Since(since) > still {
			break
		}
	}
	c.tcpdump.Signal("INT")
	c.tcpdump.Wait()
	c.tcpdump = nil
	return c.file
}

// The two protocols that are disabled take any short Send for one of theirs.
// RoCE leaves the UDP checksum zero, on IPv6 too.
const tshark = "tshark -n --disable-protocol rpcordma --disable-protocol smb_direct " +
	"-o tcp.try_heuristic_first:TRUE -o udp.ignore_ipv6_zero_checksum:TRUE"

// Fields returns a row of tshark's fields for each packet that matches a
// display filter. A field that occurs several times is joined with commas.
func (c *Capture) Fields(filter string, fields ...string) [][]string {
	c.tb.Helper()
	file := c.Stop()
	// The output goes to a file, to keep it apart from the warnings that tshark prints for root.
	Host.Run(c.tb, "%s -r %s -Y %s -T fields -e %s >%[2]s.txt",
		tshark, Quote(file), Quote(filter), strings.Join(fields, " -e "))
	out, err := os.ReadFile(file + ".txt")
	require.NoError(c.tb, err)
	var rows [][]string
	for line := range strings.Lines(string(out)) {
		rows = append(rows, strings.Split(strings.TrimSuffix(line, "\n"), "\t"))
	}
	return rows
}

// Count returns the number of packets that match a display filter.
func (c *Capture) Count(filter string) int {
	c.tb.Helper()
	return len(c.Fields(filter, "frame.number"))
}

// From returns the display filter for packets that addr sent.
func From(addr netip.Addr) string {
	if addr.Is4() {
		return "ip.src == " + addr.String()
	}
	return "ipv6.src == " + addr.String()
}

// Malformed describes each packet from addr in which tshark finds an error. The
// test fails if tshark takes none of addr's packets for RoCE or iWARP.
func (c *Capture) Malformed(addr netip.Addr) []string {
	c.tb.Helper()
	const severityError = "8388608"
	var bad []string
	understood := false
	fields := []string{"frame.number", "frame.protocols", "_ws.malformed", "_ws.expert.severity", "_ws.expert.message"}
	for _, row := range c.Fields(From(addr), fields...) {
		understood = understood || strings.Contains(row[1], "infiniband") || strings.Contains(row[1], "iwarp_mpa")
		if row[2] != "" || strings.Contains(row[3], severityError) {
			bad = append(bad, strings.Join(row, " "))
		}
	}
	require.True(c.tb, understood, "the capture has no RDMA packet from %v", addr)
	return bad
}
