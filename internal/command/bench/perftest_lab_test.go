//go:build lab

package bench

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// BenchmarkLabWriteBandwidth has guest 2 write to guest 1 over rxe, in turns with
// ib_write_bw, with an Endpoint and with transfers of scattered pages. The first two
// keep 128 Writes of 64 KiB in flight and poll, and a transfer has as many pages. Each
// iteration is a round, so run it with -benchtime 15x.
func BenchmarkLabWriteBandwidth(b *testing.B) {
	const size, turn = 64 << 10, 2 * time.Second
	server, client := lab.Guest(b, 1), lab.Guest(b, 2)
	host := server.Addr(lab.RXE1)
	switch lab.Role() {
	case "server":
		lc := conn.ListenConfig{Backend: provider.Adapter, FailureTimeout: time.Minute}
		l, err := lc.ListenEndpoint(b.Context(), "roce", netip.AddrPortFrom(host, 0).String())
		require.NoError(b, err)
		control, err := net.Listen("tcp", netip.AddrPortFrom(host, 0).String())
		require.NoError(b, err)
		node := listenOnRXE(b, server)
		s := Server{
			Node:   func() (*transfer.Node, error) { return node, nil },
			Failed: func(_ net.Addr, err error) { b.Error(err) },
		}
		fmt.Println("listening on", l.Addr(), "and", control.Addr())
		go func() { b.Error(s.Serve(b.Context(), control)) }()
		b.Fatal(s.ServeEndpoints(b.Context(), l))
	case "client":
		d := conn.Dialer{Backend: provider.Adapter, FailureTimeout: time.Minute, BusyPoll: 100 * time.Millisecond}
		e, err := DialEndpoint(b.Context(), &d, "roce", os.Getenv("SERVER"), size, false)
		require.NoError(b, err)
		control, err := net.Dial("tcp", os.Getenv("CONTROL"))
		require.NoError(b, err)
		node := listenOnRXE(b, client)
		transfers, err := NewTransfers(b.Context(), node, control)
		require.NoError(b, err)
		pages, err := transfers.Lease(size)
		require.NoError(b, err)
		require.Len(b, node.Stats().Rails, 1)
		tests := map[string]Test{"endpoint": e.Pipeline(conn.OpWrite), "transfer": pages.Test(conn.OpWrite, 1)}
		for {
			var name string
			_, err := fmt.Scanln(&name)
			require.NoError(b, err)
			s, err := tests[name](turn)
			require.NoError(b, err)
			fmt.Println("wrote", s.Operations, "in", int64(s.Elapsed))
		}
	}

	addresses := server.Spawn(b, "server").WaitFor(`listening on (\S+) and (\S+)`)
	writer := client.Spawn(b, "client", lab.Env("SERVER", addresses[1]), lab.Env("CONTROL", addresses[2]))
	writes := int64(1000) // set to our last count, so that the turns are about equally long
	ours := func(name string) Test {
		return func(time.Duration) (Sample, error) {
			writer.Send(name)
			match := writer.WaitFor(`wrote (\d+) in (\d+)`)
			var s Sample
			_, err := fmt.Sscan(match[1]+" "+match[2], &s.Operations, &s.Elapsed)
			s.Bytes, writes = s.Operations*size, max(s.Operations, 256)
			return s, err
		}
	}
	perftest := func(time.Duration) (Sample, error) {
		port := lab.Port(b)
		command := fmt.Sprintf("ib_write_bw -R -F -N -d %s -s %d -n %d -p %d", lab.RXE1.Device(), size, writes, port)
		passive := server.Start(b, "%s", command)
		server.WaitListening(b, port)
		table := client.Run(b, "%s %v", command, host)
		passive.Wait()
		// The columns are bytes, iterations, peak and average, in MiB/s.
		row := regexp.MustCompile(`(?m)^\s*65536\s+\d+\s+\S+\s+(\S+)`).FindStringSubmatch(table)
		require.NotNil(b, row, table)
		rate, err := strconv.ParseFloat(row[1], 64)
		elapsed := time.Duration(float64(writes*size) / (rate * (1 << 20)) * float64(time.Second))
		return Sample{Operations: writes, Bytes: writes * size, Elapsed: elapsed}, err
	}

	contenders := []Contender{{"ib_write_bw", perftest}, {"endpoint", ours("endpoint")}, {"transfer", ours("transfer")}}
	for _, c := range contenders[1:] {
		_, err := c.Test(turn) // warms up
		require.NoError(b, err)
	}
	samples := make([][]Sample, len(contenders))
	for round := 0; b.Loop(); round++ {
		for i := range contenders {
			next := (round + i) % len(contenders)
			s, err := contenders[next].Test(turn)
			require.NoError(b, err)
			samples[next] = append(samples[next], s)
		}
	}
	b.ReportMetric(0, "ns/op")
	for i, c := range contenders {
		r := summarise(c.Name, samples[i], samples[0])
		b.ReportMetric(r.BytesPerSecond/1e6, r.Name+"-MB/s")
		b.ReportMetric(r.Speed, r.Name+"-ratio")
		b.ReportMetric(r.Spread, r.Name+"-spread")
	}
}

// listenOnRXE returns a node on a guest's first device alone, so that it has one rail as the others do.
func listenOnRXE(b *testing.B, guest lab.Machine) *transfer.Node {
	addr := guest.Addr(lab.RXE1)
	node, err := transfer.Listen(b.Context(), "roce", netip.AddrPortFrom(addr, 0).String(), transfer.Config{
		Providers:      []provider.Provider{roce.Adapters()},
		Advertise:      []netip.Prefix{netip.PrefixFrom(addr, addr.BitLen())},
		FailureTimeout: time.Minute,
	})
	require.NoError(b, err)
	return node
}
