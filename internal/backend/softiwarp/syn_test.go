package softiwarp

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

// synHeaders returns IPv4 and IPv6 headers of a SYN with the class Bulk.
func synHeaders(options ...byte) [][]byte {
	class := qos.Bulk.TrafficClass()
	ipv4, ipv6 := make([]byte, 20), make([]byte, 40)
	ipv4[0], ipv4[1], ipv4[9] = 0x45, class, 6
	ipv6[0], ipv6[1], ipv6[6] = 0x60|class>>4, class<<4, 6
	tcp := append(make([]byte, 20), options...)
	return [][]byte{slices.Concat(ipv4, tcp), slices.Concat(ipv6, tcp)}
}

var linuxOptions = []byte{2, 4, 5, 180, 4, 2, 8, 10, 1, 2, 3, 4, 0, 0, 0, 0, 1, 3, 3, 7}

func TestParseSYN(t *testing.T) {
	for name, c := range map[string]struct {
		options []byte
		want    tcpClock
	}{
		"Linux":     {linuxOptions, tcpClock{0x01020304, true}},
		"Padded":    {[]byte{1, 1, 8, 10, 0, 0, 0, 9, 0, 0, 0, 0}, tcpClock{9, true}},
		"None":      {},
		"NoLength":  {options: slices.Concat([]byte{2, 0}, linuxOptions)},
		"TooLong":   {options: slices.Concat([]byte{2, 200}, linuxOptions)},
		"AfterEnd":  {options: slices.Concat([]byte{0}, linuxOptions)},
		"Truncated": {options: linuxOptions[:12]},
	} {
		for _, headers := range synHeaders(c.options...) {
			require.Equal(t, savedSYN{qos.Bulk, c.want}, parseSYN(headers), name)
		}
	}
}

func FuzzParseSYN(f *testing.F) {
	for _, headers := range synHeaders(linuxOptions...) {
		f.Add(headers)
	}
	f.Fuzz(func(t *testing.T, headers []byte) {
		if syn := parseSYN(headers); syn.clock.known {
			require.Contains(t, string(headers), string(slices.Concat([]byte{8, 10}, be32(syn.clock.value))))
		}
	})
}
