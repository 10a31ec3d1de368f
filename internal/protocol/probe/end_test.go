package probe

import (
	"bytes"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// sampleEnd returns a listener's end as the given side sees it.
func sampleEnd(side qos.Side) verbs.End {
	port := qos.Component{Kind: qos.Port, Side: side, Name: "eth1", Source: qos.Reported}
	rate := qos.Figure[qos.Rate]{Value: 256, Source: qos.Reported}
	return verbs.End{
		Components: []qos.Component{port},
		Limits:     []provider.Limit{{Component: port, Return: side == qos.Local, Rate: rate}},
		Fixes: []verbs.Fix{{
			Kind: verbs.FixRoute, Interface: "eth2", Prefix: netip.MustParsePrefix("10.9.0.0/16"), Gateway: here, Table: 7403,
		}},
	}
}

var sampleSighting = verbs.Sighting{
	LinkAddr: net.HardwareAddr("abcdef"), Subnets: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/24")},
}

// describeSample repeats what the prober has seen.
func describeSample(seen verbs.Sighting) (Description, bool) {
	return Description{sampleEnd(qos.Local), seen}, true
}

// descriptionBytes is the encoding of the samples, written by hand from docs/paths.md.
const descriptionBytes = "\x00\x3a" + "\x06abcdef" + "\x01\x0a\x00\x00\x00\x18" + "\x01\x00\x04\x04porteth1" +
	"\x01" + "\x01\x00" + "\x00\x00\x00\x00\x00\x00\x01\x00" +
	"\x01" + "\x02\x10\x00\x00\x1c\xeb" + "\x04\x0a\x09\x00\x00" + "\x04\x0a\x00\x00\x01" + "\x04eth2"

func TestDescriptionEncoding(t *testing.T) {
	d, _ := describeSample(sampleSighting)
	assert.Equal(t, descriptionBytes, string(d.marshal()))
	for want, edit := range map[string][2]string{
		"subnet":       {"\x00\x18", "\x00\x21"},
		"plain text":   {"eth1", "\x1b[2J"},
		"out of range": {"eth1\x01\x01\x00", "eth1\x01\x01\x01"},
		"cut short":    {"\x04eth2", "\x05eth2"},
		"too long":     {"\x04eth2", "\x10eth2"},
	} {
		_, err := readDescription(strings.NewReader(strings.Replace(descriptionBytes, edit[0], edit[1], 1)))
		require.ErrorIs(t, err, verbs.ErrProtocol, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestAProbeGetsOneDescription(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := connect(t, NewServer(noAddresses), qos.Tbps, qos.Tbps, func() time.Duration { return 0 })
		d, ok, err := c.Describe(sampleSighting)
		require.NoError(t, err)
		require.True(t, ok)
		assert.Equal(t, Description{sampleEnd(qos.Remote), sampleSighting}, d)

		_, ok, err = c.Describe(sampleSighting)
		require.NoError(t, err)
		assert.False(t, ok)
		require.NoError(t, c.request(message{op: opEcho}))
		require.ErrorIs(t, c.request(message{op: opDescribe, n: maxSighting + 1}), verbs.ErrUnreachable)
	})
}

func TestFirstVersionIsToldThePortsInTheGreeting(t *testing.T) {
	s := NewServer(func() []Address { return sample.Addresses })
	g, err := readGreeting(bytes.NewReader(s.greeting(visit{here, firstVersion, describeSample})))
	require.NoError(t, err)
	assert.Equal(t, sampleEnd(qos.Remote).Components, g.Addresses[0].Components)

	_, ok, err := (&Client{Greeting: g}).Describe(sampleSighting)
	require.NoError(t, err)
	assert.False(t, ok, "and is not asked")
}

func FuzzDescription(f *testing.F) {
	f.Add([]byte(descriptionBytes))
	f.Fuzz(func(t *testing.T, b []byte) {
		d, err := readDescription(bytes.NewReader(b))
		if err != nil {
			return
		}
		again, err := readDescription(bytes.NewReader(d.marshal()))
		require.NoError(t, err)
		for i := range again.Limits {
			again.Limits[i].Return = !again.Limits[i].Return // each decoding changes the point of view
		}
		require.Equal(t, d, again)
	})
}
