//go:build lab

package compat

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// Two software RoCE ends that do not recognise each other still work, as each would
// with an adapter. So these tests read and drop packets to see the signals in use.

var onlyRoCE = []string{"roce"}

// These come from the InfiniBand specification, so that the code under test does not
// decode its own packets.
const (
	udpHeaderLen = 8
	roceUDPPort  = 4791
	bthLen       = 12
	opcodeAck    = 0x11
	solicitedBit = 0x80
	// A syndrome below noCredits is an ack with a credit code, and one above it is a NAK.
	noCredits = 0x1f
)

// A packet is a RoCE packet, from its base transport header on.
type packet []byte

func (p packet) isAck() bool     { return p[0] == opcodeAck && p.syndrome() <= noCredits }
func (p packet) syndrome() byte  { return p[bthLen] }
func (p packet) solicited() bool { return p[1]&solicitedBit != 0 }

// awaitPacket returns the next packet to a local address that matches.
func awaitPacket(t *testing.T, to netip.Addr, what string, matches func(packet) bool) packet {
	t.Helper()
	// A raw socket gets a copy of each UDP packet for its address.
	socket, err := net.ListenIP("ip4:udp", &net.IPAddr{IP: to.AsSlice()})
	require.NoError(t, err)
	defer socket.Close()
	require.NoError(t, socket.SetDeadline(time.Now().Add(*limit)))
	buf := make([]byte, 1<<16)
	for {
		n, _, err := socket.ReadFrom(buf)
		require.NoError(t, err, "waiting for %s", what)
		isRoCE := n > udpHeaderLen+bthLen && binary.BigEndian.Uint16(buf[2:]) == roceUDPPort
		if isRoCE && matches(buf[udpHeaderLen:n]) {
			return buf[udpHeaderLen:n]
		}
	}
}

// drop discards the RoCE packets for an address that match an nftables expression.
func drop(t *testing.T, to netip.Addr, match string) (mend func()) {
	table := fmt.Sprintf("ip compat%x", to.As4())
	rule := fmt.Sprintf("ip daddr %v udp dport %d %s drop", to, roceUDPPort, match)
	chain := "chain input { type filter hook input priority 0; " + rule + "; }"
	lab.Host.Run(t, "nft %s", lab.Quote("table "+table+" { "+chain+"; }"))
	mend = sync.OnceFunc(func() { lab.Host.Run(t, "nft delete table %s", table) })
	t.Cleanup(mend)
	return mend
}

// An end puts credits in its acks only if it knows the prefix of its peer's GUID.
// Both ends have the same socket buffer, so they grant the same if their units agree.
func TestLabRoCECredits(t *testing.T) {
	eachPair(t, onlyRoCE, func(t *testing.T, p *pair) {
		p.startOnLoopback("roce-credits")
		p.awaitRequest("watch")
		fromDialer := awaitPacket(t, p.listenerAddr, "the dialer's ack", packet.isAck).syndrome()
		fromListener := awaitPacket(t, p.dialerAddr, "the listener's ack", packet.isAck).syndrome()
		require.NotEqual(t, byte(noCredits), fromDialer, "the dialer does not recognise the listener")
		require.NotEqual(t, byte(noCredits), fromListener, "the listener does not recognise the dialer")
		require.Equal(t, fromDialer, fromListener, "the two ends' credit codes")
		p.answer()
		p.wait()
	})
}

// A credit of 0 tells senders to take turns, and they answer with the solicited bit.
func TestLabRoCETurns(t *testing.T) {
	eachPair(t, onlyRoCE, func(t *testing.T, p *pair) {
		p.startOnLoopback("roce-turns")
		p.awaitRequest("watch")
		awaitPacket(t, p.dialerAddr, "a credit of 0", func(p packet) bool { return p.isAck() && p.syndrome() == 0 })
		awaitPacket(t, p.listenerAddr, "the solicited bit", packet.solicited)
		p.answer()
		p.wait()
	})
}

// A multipath connection survives a peer that misreads the flags that ask for an
// answer, and only suspects its paths more often. So this test reads the flags.
func TestLabMultipathFrames(t *testing.T) {
	// These come from the specification in docs/multipath.md.
	const headerLen, answer, urgent = 32, 0x01, 0x02
	data := bytes.Repeat([]byte{0xee}, 16)
	hasFlags := func(flags byte) func(packet) bool {
		return func(p packet) bool {
			before, _, found := bytes.Cut(p, data)
			if !found || len(before) < bthLen+headerLen {
				return false
			}
			// No path is in doubt, and the reserved bytes and the top of the length are zero.
			return bytes.HasPrefix(before[len(before)-headerLen:], []byte{flags, 0, 0, 0, 0})
		}
	}
	eachPair(t, onlyRoCE, func(t *testing.T, p *pair) {
		p.startOnLoopback("multipath-frames")
		p.awaitRequest("watch")
		awaitPacket(t, p.listenerAddr, "a frame that asks for an answer", hasFlags(answer))
		awaitPacket(t, p.listenerAddr, "an urgent frame", hasFlags(answer|urgent))
		p.answer()
		p.wait()
	})
}

func TestLabRoCELoss(t *testing.T) {
	eachPair(t, onlyRoCE, func(t *testing.T, p *pair) {
		t.Parallel()
		p.startOnLoopback("roce-loss")
		p.awaitRequest("drop")
		const oneIn37 = "numgen inc mod 37 0"
		mendDialer := drop(t, p.dialerAddr, oneIn37)
		mendListener := drop(t, p.listenerAddr, oneIn37)
		p.answer()
		p.awaitRequest("mend")
		mendDialer()
		mendListener()
		p.answer()
		p.wait()
	})
}

func TestLabRoCEDisconnectAcks(t *testing.T) {
	eachPair(t, onlyRoCE, func(t *testing.T, p *pair) {
		t.Parallel()
		p.startOnLoopback("roce-disconnect-acks")
		p.awaitRequest("drop")
		drop(t, p.listenerAddr, fmt.Sprintf("@th,%d,8 %d", 8*udpHeaderLen, opcodeAck))
		p.answer()
		p.wait()
	})
}
