package probe

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

var here = netip.MustParseAddr("10.0.0.1")

// A slowPipe delays what is written to it as a link of the given rate would.
type slowPipe struct {
	net.Conn
	rate  qos.Rate
	delay func() time.Duration
}

func (p slowPipe) Write(b []byte) (int, error) {
	if len(b) == messageLen {
		time.Sleep(p.delay())
	} else {
		time.Sleep(time.Duration(float64(len(b)) / p.rate.BytesPerSecond() * float64(time.Second)))
	}
	return p.Conn.Write(b)
}

// connect returns a client of s, over a pipe with the given rates. delay gives the
// time that each of the client's requests takes.
func connect(t *testing.T, s *Server, up, down qos.Rate, delay func() time.Duration) *Client {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		_ = s.converse(slowPipe{far, down, func() time.Duration { return 0 }}, visit{here, newestVersion, describeSample})
	}()
	t.Cleanup(func() { near.Close() })
	g, err := readGreeting(near)
	require.NoError(t, err)
	return &Client{Greeting: g, conn: slowPipe{near, up, delay}}
}

func noAddresses() []Address { return nil }
