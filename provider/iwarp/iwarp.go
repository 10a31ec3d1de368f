// Package iwarp provides iWARP, which is RDMA over TCP (RFC 5040, 5041, 5044 and
// 6581). It works through an adapter, or in software on any machine.
//
// Package conn uses both unless it is given other providers, so programs need
// this package only to change a setting or to insist on one of them.
package iwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softiwarp"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Config configures software iWARP. The zero Config works.
type Config struct {
	// DisableCRC stops this end from asking for a CRC on each frame. CRCs are
	// still used if the peer asks. Without them, only TCP's checksum guards
	// the data.
	DisableCRC bool

	// MPARevision is the revision of the handshake with which to dial. Zero
	// means 2; set 1 for a peer that supports only that. Listeners accept both.
	MPARevision int

	// MaxFPDU is the size in bytes of the largest frame to send, at least 128.
	// Zero means TCP's segment size, since adapters may refuse more, or just under
	// 64 KiB if the peer says that it takes that, as this library does. A value
	// over the segment size asserts that every peer takes such frames.
	MaxFPDU int

	// CongestionControl names TCP's congestion control algorithm, such as
	// "cubic". Empty means the system's default. It can be set only on Linux.
	CongestionControl string

	// DisablePortMapper turns off the iWARP port mapper, which uses UDP port 3935 to
	// find the TCP port of an adapter's listener. An adapter whose host runs iwpmd then
	// cannot be dialed, and its own dials to this host are delayed by 10 s.
	DisablePortMapper bool
}

// Software returns the provider that speaks iWARP over ordinary TCP sockets. It
// needs no device and no privilege, and holds nothing that has to be closed.
// If c is not valid, dialing and listening fail and say why.
func Software(c Config) provider.Provider {
	return softiwarp.New(softiwarp.Config{
		DisableCRC:        c.DisableCRC,
		MPARevision:       c.MPARevision,
		MaxFPDU:           c.MaxFPDU,
		CongestionControl: c.CongestionControl,
		DisablePortMapper: c.DisablePortMapper,
	})
}
