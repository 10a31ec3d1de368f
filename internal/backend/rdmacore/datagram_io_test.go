//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestSenderOfARoCEDatagram(t *testing.T) {
	own, peer := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("69.0.2.2") // 69 is how IPv4's header begins
	q := &datagramQP{provider: New(RoCE, nil), addr: netip.AddrPortFrom(own, 1)}
	sender := func(header []byte) (netip.Addr, bool) {
		from, ok := q.senderOf(&ffi.WC{Flags: ffi.WCHasGRH}, (*[grhSize]byte)(header))
		return from.Addr, ok
	}

	header := ib.GRH{Source: peer, Dest: own}.Append(nil)
	from, ok := sender(header)
	assert.True(t, ok)
	assert.Equal(t, peer, from, "RoCE v1")

	copy(header[20:], []byte{0x45, 8: 64, 17, 12: 192, 0, 2, 3, 192, 0, 2, 1})
	from, ok = sender(header)
	assert.True(t, ok)
	assert.Equal(t, netip.MustParseAddr("192.0.2.3"), from, "IPv4, after what an earlier packet left")

	_, ok = sender(ib.GRH{Source: netip.MustParseAddr("fd00::2"), Dest: netip.MustParseAddr("fd00::192.0.2.1")}.Append(nil))
	assert.False(t, ok, "IPv6, to an address that ends as the bound one")
}

func TestAGRHIsAnsweredWithAGRH(t *testing.T) {
	q := &datagramQP{provider: New(InfiniBand, nil)}
	grh := ib.GRH{TrafficClass: 0x48, FlowLabel: 0x12345, HopLimit: 1, Source: netip.MustParseAddr("fe80::2")}
	header := (*[grhSize]byte)(grh.Append(nil))
	reply := func(flags uint32) (*ffi.AHAttr, error) {
		from, _ := q.senderOf(&ffi.WC{Flags: flags, SourceLID: 7, SL: 3}, header)
		return q.handleAttr(q.handleKeyOf(from))
	}

	attr, err := reply(ffi.WCHasGRH)
	assert.NoError(t, err)
	want := ffi.AHAttr{DLID: 7, SL: 3, Global: 1, DGID: grh.Source.As16(), HopLimit: 255, TrafficClass: 0x48, FlowLabel: 0x12345}
	assert.Equal(t, &want, attr)

	attr, err = reply(0)
	assert.NoError(t, err)
	assert.Equal(t, &ffi.AHAttr{DLID: 7, SL: 3}, attr)

	q.requiresGRH = true
	_, err = reply(0)
	assert.ErrorIs(t, err, verbs.ErrUnreachable)
}
