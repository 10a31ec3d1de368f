package probe

import (
	"bytes"
	"fmt"
	"io"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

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
		g, err := readGreeting(bytes.NewReader(NewServer(func() []Address { return all }).greeting(visit{reached, newestVersion, nil})))
		require.NoError(t, err)
		assert.Equal(t, reached, g.Addresses[0].Addr)
		assert.Len(t, g.Addresses, map[int]int{0: MaxAddresses, 32: 9}[components])
		for _, a := range g.Addresses {
			assert.True(t, a.Addr.IsPrivate(), a.Addr)
			assert.Len(t, a.Components, components)
		}
	}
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

// A counter counts the bytes written to it.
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
		}{bytes.NewReader(requests), &sent}, visit{here, newestVersion, nil})
		require.LessOrEqual(t, sent.n, greetingLen+2*maxRequests*messageLen+maxBytes)
	})
}
