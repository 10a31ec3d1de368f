package conn_test

import (
	"fmt"
	"io"
	"net"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// BenchmarkBehindSilentClients measures the first echo of a client that connects right
// after 4,000 others, which send nothing or only the start of an MPA Request.
func BenchmarkBehindSilentClients(b *testing.B) {
	for _, c := range []struct {
		plainTCP bool
		network  string
	}{{false, "iwarp"}, {true, "iwarp"}, {true, "tcp"}} {
		for _, sent := range []int{0, 8, 18} {
			b.Run(fmt.Sprintf("PlainTCP=%v/%s/sent=%d", c.plainTCP, c.network, sent), func(b *testing.B) {
				var worst time.Duration
				var most int64
				for b.Loop() {
					delay, held := echoBehindSilentClients(b, c.plainTCP, c.network, (mpaKey + "\x40\x01")[:sent])
					worst, most = max(worst, delay), max(most, held)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(worst.Seconds()*1000, "worst-ms")
				b.ReportMetric(float64(most), "goroutines")
			})
		}
	}
}

// echoBehindSilentClients also returns how many goroutines the listener then has for them.
func echoBehindSilentClients(b *testing.B, plainTCP bool, network, first string) (time.Duration, int64) {
	s := softwareIWARP()
	s.Listen.PlainTCP = plainTCP
	l := s.Listener(b)
	defer l.Close()
	var handlers atomic.Int64
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			handlers.Add(1)
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c) // the client reports a failure
			}()
		}
	}()
	before := runtime.NumGoroutine()
	for range 4000 {
		c, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
		require.NoError(b, err)
		defer c.Close()
		require.NoError(b, c.SetLinger(0)) // so that the next round finds free ports
		_, err = io.WriteString(c, first)
		require.NoError(b, err)
	}
	dial := s.Dialer.Dial
	if network == "tcp" {
		dial = net.Dial
	}
	began := time.Now()
	c, err := dial(network, l.Addr().String())
	require.NoError(b, err)
	defer c.Close()
	require.NoError(b, conntest.Echo(c, []byte("x")))
	return time.Since(began), int64(runtime.NumGoroutine()-before) - handlers.Load()
}
