//go:build lab && linux

package conn_test

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

var fullCrowd = flag.Bool("full-crowd", false, "run TestLabCrowd at full size, with default timeouts, and for TCP and RoCE too")

// A crowd is many connections that each send once through one bottleneck.
type crowd struct {
	network       string
	conns, size   int
	bitsPerSecond int64
	timeout       time.Duration
	congestion    string // TCP's algorithm
	// dialFirst opens all the connections before any sends.
	dialFirst bool
}

// TestLabCrowd congests a link for longer than the failure timeout.
func TestLabCrowd(t *testing.T) {
	crowds := []crowd{{"iwarp", 200, 40_000, 20e6, 2 * time.Second, "cubic", true}}
	var options []lab.Option
	if *fullCrowd {
		options = append(options, lab.Args("-full-crowd"))
		crowds = nil
		for _, kind := range [][2]string{{"tcp", "bbr"}, {"tcp", "cubic"}, {"iwarp", "bbr"}, {"iwarp", "cubic"}, {"roce", "cubic"}} {
			for _, dialFirst := range []bool{true, false} {
				crowds = append(crowds, crowd{kind[0], 1000, 200_000, 100e6, 0, kind[1], dialFirst})
			}
		}
	}
	for _, c := range crowds {
		t.Run(fmt.Sprintf("%s-%s-dialFirst=%t", c.network, c.congestion, c.dialFirst), func(t *testing.T) {
			if lab.Isolate(t, options...) {
				c.run(t)
			}
		})
	}
}

func (c crowd) run(t *testing.T) {
	link := lab.NewLink(t, lab.Shape{RoundTrip: time.Millisecond})
	lab.Host.Run(t, "for dev in near1 far1; do ip route change $(ip route show table 10 dev $dev) dev $dev table 10 congctl %s; done", c.congestion)
	s := iwarpWithTimeout(c.timeout)
	if c.network == "roce" {
		s = over(roce.Software(roce.Config{}), "")
	}
	s.Address = netip.AddrPortFrom(link.Far, 0).String()
	var l net.Listener
	dial := func() (net.Conn, error) { return s.Dialer.Dial(s.Network, l.Addr().String()) }
	if c.network == "tcp" {
		var err error
		l, err = net.Listen("tcp", s.Address)
		require.NoError(t, err)
		defer l.Close()
		dial = func() (net.Conn, error) { return net.Dial("tcp", l.Addr().String()) }
	} else {
		l = s.Listener(t)
	}
	received := make(chan error, c.conns)
	go c.receive(l, received)

	conns := make([]net.Conn, c.conns)
	for i := 0; c.dialFirst && i < c.conns; i++ {
		var err error
		conns[i], err = dial()
		require.NoError(t, err)
	}
	link.Set(lab.Shape{RoundTrip: time.Millisecond, BitsPerSecond: c.bitsPerSecond, Queue: 50 * time.Millisecond})
	data, start := conntest.Bytes(1, c.size), time.Now()
	errs := make([]error, c.conns)
	var senders sync.WaitGroup
	for i, sender := range conns {
		senders.Go(func() {
			if sender == nil {
				sender, errs[i] = dial()
			}
			if errs[i] == nil {
				_, err := sender.Write(data)
				errs[i] = errors.Join(err, sender.Close())
			}
		})
	}
	senders.Wait()
	require.NoError(t, errors.Join(errs...))
	for i := range errs {
		errs[i] = <-received
	}
	require.NoError(t, errors.Join(errs...))
	t.Logf("%d connections took %v, and the link dropped %d packets", c.conns, time.Since(start), link.Overflows())
	// Software RoCE's connections share one congestion window, so they queue at the sender.
	if c.network != "roce" {
		require.Greater(t, link.Overflows(), int64(c.conns), "the link was not congested")
	}
}

func (c crowd) receive(l net.Listener, results chan<- error) {
	for {
		receiver, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer receiver.Close()
			n, err := io.Copy(io.Discard, receiver)
			if err == nil && n != int64(c.size) {
				err = fmt.Errorf("the stream ended after %d bytes", n)
			}
			results <- err
		}()
	}
}
