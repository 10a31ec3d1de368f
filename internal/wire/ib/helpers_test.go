package ib_test

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/gopacket/layers"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/dissect"
)

// A captured packet is one that Linux's rxe sent.
type captured struct {
	bytes  []byte
	source netip.AddrPort
	dest   netip.Addr
	id     uint16
	bth    *dissect.BTH
}

func captures(t testing.TB) (all []captured) {
	names, err := filepath.Glob("../mad/testdata/*.pcap")
	require.NoError(t, err)
	require.NotEmpty(t, names)
	for _, name := range names {
		file, err := os.ReadFile(name)
		require.NoError(t, err)
		packets, err := dissect.ReadCapture(bytes.NewReader(file))
		require.NoError(t, err)
		for _, p := range packets {
			udp, flow := p.TransportLayer().(*layers.UDP), p.NetworkLayer().NetworkFlow()
			from, _ := netip.AddrFromSlice(flow.Src().Raw())
			c := captured{bytes: udp.Payload, source: netip.AddrPortFrom(from, uint16(udp.SrcPort))}
			c.dest, _ = netip.AddrFromSlice(flow.Dst().Raw())
			c.bth = p.Layer(dissect.LayerTypeBTH).(*dissect.BTH)
			if ip, ok := p.NetworkLayer().(*layers.IPv4); ok {
				c.id = ip.Id
			}
			all = append(all, c)
		}
	}
	return all
}

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	require.NoError(t, err)
	return b
}
