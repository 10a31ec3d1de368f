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
)

// BenchmarkLabWriteBandwidth has guest 2 write to guest 1 over rxe, with an
// Endpoint and with ib_write_bw in turns. Both keep 128 Writes of 64 KiB in flight
// and poll. Each iteration is a round, so run it with -benchtime 15x.
func BenchmarkLabWriteBandwidth(b *testing.B) {
	const size, turn = 64 << 10, 2 * time.Second
	server, client := lab.Guest(b, 1), lab.Guest(b, 2)
	host := server.Addr(lab.RXE1)
	switch lab.Role() {
	case "server":
		lc := conn.ListenConfig{Backend: provider.Adapter, FailureTimeout: time.Minute}
		l, err := lc.ListenEndpoint(b.Context(), "roce", netip.AddrPortFrom(host, 0).String())
		require.NoError(b, err)
		fmt.Println("listening on", l.Addr())
		s := Server{Failed: func(_ net.Addr, err error) { b.Error(err) }}
		b.Fatal(s.ServeEndpoints(b.Context(), l))
	case "client":
		d := conn.Dialer{Backend: provider.Adapter, FailureTimeout: time.Minute, BusyPoll: 100 * time.Millisecond}
		e, err := DialEndpoint(b.Context(), &d, "roce", os.Getenv("SERVER"), size, false)
		require.NoError(b, err)
		for test := e.Pipeline(conn.OpWrite); ; {
			_, err := fmt.Scanln()
			require.NoError(b, err)
			s, err := test(turn)
			require.NoError(b, err)
			fmt.Println("wrote", s.Operations, "in", int64(s.Elapsed))
		}
	}

	address := server.Spawn(b, "server").WaitFor(`listening on (\S+)`)[1]
	writer := client.Spawn(b, "client", lab.Env("SERVER", address))
	writes := int64(1000) // set to the Endpoint's last count, so that the turns are equally long
	endpoint := func(time.Duration) (Sample, error) {
		writer.Send("")
		match := writer.WaitFor(`wrote (\d+) in (\d+)`)
		var s Sample
		_, err := fmt.Sscan(match[1]+" "+match[2], &s.Operations, &s.Elapsed)
		s.Bytes, writes = s.Operations*size, max(s.Operations, 256)
		return s, err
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

	var ratios, rates, baselines []float64
	_, err := endpoint(turn) // warms up
	require.NoError(b, err)
	for round := 0; b.Loop(); round++ {
		tests, samples := [2]Test{perftest, endpoint}, [2]Sample{}
		for _, i := range []int{round % 2, 1 - round%2} {
			samples[i], err = tests[i](turn)
			require.NoError(b, err)
		}
		baselines, rates = append(baselines, samples[0].rate()*size/1e6), append(rates, samples[1].rate()*size/1e6)
		ratios = append(ratios, samples[1].rate()/samples[0].rate())
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(Quantile(rates, 0.5), "MB/s")
	b.ReportMetric(Quantile(baselines, 0.5), "ib_write_bw-MB/s")
	b.ReportMetric(Quantile(ratios, 0.5), "x-ib_write_bw")
}
