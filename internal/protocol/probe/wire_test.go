package probe

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

var sample = Greeting{version: 1, Listener: 7, Addresses: []Address{{
	Addr: here, Networks: []string{"roce", "iwarp"}, Rate: 256,
	Components: []qos.Component{
		{Kind: qos.Port, Side: qos.Remote, Name: "eth0", Source: qos.Reported},
		{Kind: "rack", Side: qos.Remote, Name: "r1", Source: qos.Configured},
	},
}}}

// sampleBytes is the encoding of sample, written by hand from docs/paths.md.
const sampleBytes = "\x01\x01\x00\x2e" + "\x00\x00\x00\x00\x00\x00\x00\x07" +
	"\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff\x0a\x00\x00\x01" + "\x00\x00\x00\x00\x00\x00\x01\x00" + "\x06\x02" +
	"\x00\x04\x04porteth0" + "\x01\x04\x02rackr1"

func TestGreeting(t *testing.T) {
	assert.Equal(t, sampleBytes, string(sample.marshal()))
	got, err := readGreeting(strings.NewReader(sampleBytes))
	require.NoError(t, err)
	assert.Equal(t, sample, got)

	for want, edit := range map[string][2]string{
		"version 3":     {"\x01\x01\x00\x2e", "\x03\x01\x00\x2e"},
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
	assert.True(t, edited(55, 2), "a newer prober gets the version that this listener has")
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
