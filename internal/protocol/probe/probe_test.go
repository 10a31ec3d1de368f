package probe

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

var (
	here   = netip.MustParseAddr("10.0.0.1")
	sample = Greeting{Listener: 7, Addresses: []Address{{
		Addr: here, Networks: []string{"roce", "iwarp"}, Rate: 256,
		Components: []qos.Component{
			{Kind: qos.Port, Side: qos.Remote, Name: "eth0", Source: qos.Reported},
			{Kind: "rack", Side: qos.Remote, Name: "r1", Source: qos.Configured},
		},
	}}}
)

// sampleBytes is sample, written from the specification.
const sampleBytes = "\x01\x01\x00\x2e" + "\x00\x00\x00\x00\x00\x00\x00\x07" +
	"\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff\x0a\x00\x00\x01" + "\x00\x00\x00\x00\x00\x00\x01\x00" + "\x06\x02" +
	"\x00\x04\x04porteth0" + "\x01\x04\x02rackr1"

func TestGreeting(t *testing.T) {
	assert.Equal(t, sampleBytes, string(sample.marshal()))
	got, err := readGreeting(strings.NewReader(sampleBytes))
	require.NoError(t, err)
	assert.Equal(t, sample, got)

	for want, edit := range map[string][2]string{
		"version 2":     {"\x01\x01\x00\x2e", "\x02\x01\x00\x2e"},
		"over the":      {"\x01\x01\x00\x2e", "\x01\x41\x00\x2e"},
		"cut short":     {"\x01\x01\x00\x2e", "\x01\x02\x00\x2e"},
		"no listener":   {"\x07", "\x00"},
		"out of range":  {"\x0a\x00\x00\x01\x00", "\x0a\x00\x00\x01\x80"},
		"plain text":    {"eth0", "\x1b[2J"},
		"is not plain":  {"rack", "a,bc"},
		"not plain tex": {"r1", "\xff\xfe"},
	} {
		_, err := readGreeting(strings.NewReader(strings.Replace(sampleBytes, edit[0], edit[1], 1)))
		require.ErrorIs(t, err, verbs.ErrProtocol, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestGreetingKeepsToItsLimits(t *testing.T) {
	for _, components := range []int{0, 32} {
		var all []Address
		for i := range 200 {
			a := Address{Addr: netip.AddrFrom4([4]byte{10, 0, 1, byte(i)})}
			for j := range components {
				a.Components = append(a.Components, qos.Component{Kind: "k", Name: fmt.Sprintf("%200d", j)})
			}
			all = append(all, a)
		}
		for _, addr := range []string{"127.0.0.1", "fe80::1%eth0", "169.254.0.1", "224.0.0.1", "::"} {
			all = append([]Address{{Addr: netip.MustParseAddr(addr)}}, all...)
		}
		reached := all[len(all)-1].Addr
		g, err := readGreeting(bytes.NewReader(NewServer(func() []Address { return all }).greeting(reached)))
		require.NoError(t, err)
		assert.Equal(t, reached, g.Addresses[0].Addr)
		assert.Len(t, g.Addresses, map[int]int{0: MaxAddresses, 32: 9}[components])
		for _, a := range g.Addresses {
			assert.True(t, a.Addr.IsPrivate(), a.Addr)
			assert.Len(t, a.Components, components)
		}
	}
}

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

func connect(t *testing.T, s *Server, up, down qos.Rate, delay func() time.Duration) *Client {
	near, far := net.Pipe()
	go func() {
		defer far.Close()
		_ = s.converse(slowPipe{far, down, func() time.Duration { return 0 }}, here)
	}()
	t.Cleanup(func() { near.Close() })
	g, err := readGreeting(near)
	require.NoError(t, err)
	return &Client{Greeting: g, conn: slowPipe{near, up, delay}}
}

func noAddresses() []Address { return nil }

func TestMeasurements(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		spiky := func() time.Duration {
			if calls++; calls%4 == 1 {
				return 9 * time.Millisecond
			}
			return 31 * time.Microsecond
		}
		latency, err := connect(t, NewServer(noAddresses), qos.Gbps, qos.Gbps, spiky).Latency()
		require.NoError(t, err)
		assert.Equal(t, 31*time.Microsecond, latency, "the median ignores spikes")

		for _, rates := range [][2]qos.Rate{{qos.Gbps, 40 * qos.Mbps}, {40 * qos.Mbps, qos.Gbps}} {
			rate, err := connect(t, NewServer(noAddresses), rates[0], rates[1], func() time.Duration { return 20 * time.Millisecond }).Bandwidth()
			require.NoError(t, err)
			assert.InEpsilon(t, 40e6, float64(rate), 0.11, "the slower direction counts")
		}
	})
}

func TestOneStallDoesNotSetTheBandwidth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := connect(t, NewServer(noAddresses), 40*qos.Mbps, qos.Gbps, func() time.Duration { return 0 })
		c.conn = &stallOnce{ReadWriter: c.conn}
		rate, err := c.Bandwidth()
		require.NoError(t, err)
		assert.InEpsilon(t, 40e6, float64(rate), 0.01)
	})
}

type stallOnce struct {
	io.ReadWriter
	stalled bool
}

func (s *stallOnce) Write(b []byte) (int, error) {
	if len(b) > messageLen && !s.stalled {
		s.stalled = true
		time.Sleep(time.Second)
	}
	return s.ReadWriter.Write(b)
}

// sampleHello is a probe's handshake, as docs/paths.md gives it.
const sampleHello = "\x80\x04\x00\x10\x01\x00\x00\x00" +
	"addraddrrkey\x00\x00\x00\x02" + "addraddrrkey\x00\x00\x40\x00" + "rdmaconn probe \x01"

func TestRecognize(t *testing.T) {
	edited := func(at int, to byte) bool {
		b := []byte(sampleHello + "\x00\x00")
		b[at] = to
		_, is := Recognize(b)
		return is
	}
	assert.True(t, edited(55, 1))
	assert.True(t, edited(55, 2), "a newer prober gets the version that we have")
	assert.False(t, edited(55, 0))
	assert.False(t, edited(0, 1), "a stream")
	assert.False(t, edited(6, 1), "another extension")
	assert.False(t, edited(40, 'R'))
}

func FuzzRecognize(f *testing.F) {
	f.Add([]byte(sampleHello))
	f.Add([]byte(tag))
	f.Fuzz(func(t *testing.T, b []byte) {
		if _, is := Recognize(b); is {
			require.Equal(t, tag, string(b[40:55]))
			require.EqualValues(t, 0x80, b[0])
		}
	})
}

func TestServerLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewServer(noAddresses)
		instant := func() time.Duration { return 0 }
		c := connect(t, s, qos.Tbps, qos.Tbps, instant)
		require.ErrorIs(t, c.request(message{op: opDownload, n: maxBytes + 1}), ErrRefused)
		require.ErrorIs(t, c.request(message{op: 99}), ErrRefused)
		require.True(t, s.bucket.AllowN(time.Now(), bucketKiB))
		require.ErrorIs(t, c.request(message{op: opUpload, n: 1 << 20}), ErrRefused)
		for range maxRequests - 3 {
			require.NoError(t, c.request(message{op: opEcho}))
		}
		require.ErrorIs(t, c.request(message{op: opEcho}), verbs.ErrUnreachable)

		peer := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(i / MaxPerPeer)}) }
		for i := range maxProbes {
			require.True(t, s.count(peer(i), +1))
			if i == MaxPerPeer {
				require.False(t, s.count(peer(0), +1))
			}
		}
		require.False(t, s.count(peer(maxProbes), +1))
		for i := range maxProbes {
			require.True(t, s.count(peer(i), -1))
		}
		assert.Empty(t, s.byPeer)
	})
}

func FuzzGreeting(f *testing.F) {
	f.Add([]byte(sampleBytes))
	f.Fuzz(func(t *testing.T, b []byte) {
		g, err := readGreeting(bytes.NewReader(b))
		if err != nil {
			return
		}
		again, err := readGreeting(bytes.NewReader(g.marshal()))
		require.NoError(t, err)
		require.Equal(t, g, again)
	})
}

type counter struct{ n int }

func (c *counter) Write(b []byte) (int, error) {
	c.n += len(b)
	return len(b), nil
}

func FuzzServer(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00abcd\x02\x00\x00\x00\x00\x00\x00\x01x\x03\x00\x00\x00\x0f\xff\xff\xff\x03\x00\x00\x00\x0f\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, requests []byte) {
		var sent counter
		_ = NewServer(noAddresses).converse(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(requests), &sent}, here)
		require.LessOrEqual(t, sent.n, greetingLen+2*maxRequests*messageLen+maxBytes)
	})
}
