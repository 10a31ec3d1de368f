package softib

import (
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
)

// The GUID of each port of this package starts with the 24 bits of guidPrefix, by which
// two ends recognise each other. The prefix has the locally administered bit set, so no
// vendor assigns it. But a driver that makes a GUID of a MAC address sets that bit too,
// and puts macFiller after the prefix.
const (
	guidPrefix     = 0x72dac1
	guidRandomBits = 40
	macFiller      = 0xfffe
	macFillerShift = 24
)

func newGUID(random uint64) uint64 {
	guid := guidPrefix<<guidRandomBits | random>>(64-guidRandomBits)
	if isMadeOfMAC(guid) {
		guid ^= 1 << macFillerShift
	}
	return guid
}

func hasOurPrefix(guid uint64) bool { return guid>>guidRandomBits == guidPrefix }
func isMadeOfMAC(guid uint64) bool  { return uint16(guid>>macFillerShift) == macFiller }

// isOurStack reports whether the port with the given GUID runs this package.
func isOurStack(guid uint64) bool { return hasOurPrefix(guid) && !isMadeOfMAC(guid) }

// signalsOf returns the version of the signals to use with a peer. Each end offers its
// latest in the Q_Key of its REQ or REP, where the first release has 0.
func signalsOf(guid uint64, qkey uint32) rc.Signals {
	if !isOurStack(guid) {
		return rc.NoSignals
	}
	return rc.Signals(min(max(qkey, uint32(rc.Version1)), uint32(rc.Latest)))
}

// A peerKey names a remote port. A peer that restarts has a new GUID.
type peerKey struct {
	addr netip.Addr
	guid uint64
}

// A peer is the state shared by the connections to one remote port.
type peer struct {
	rc.Peer
	key  peerKey
	refs int
	mark senderMark // its place in port.senders
	// senders counts its connections, unless it runs this package.
	senders senderCount
}

// acquirePeerLocked returns the peer for key, which the caller must release. qkey is from
// its handshake.
func (p *port) acquirePeerLocked(key peerKey, qkey uint32) *peer {
	r := p.peers[key]
	if r == nil {
		r = &peer{key: key}
		r.Init(signalsOf(key.guid, qkey))
		p.peers[key] = r
	}
	r.refs++
	return r
}

func (p *port) releasePeerLocked(r *peer) {
	r.refs--
	if r.refs == 0 {
		delete(p.peers, r.key)
	}
}

// A pathKey names one route to a remote port.
type pathKey struct {
	route Route
	guid  uint64
}

// A sharedPath is the state shared by the connections that have one pathKey.
type sharedPath struct {
	rc.Path
	key       pathKey
	refs      int
	diagnosis diagnosis
}

// acquirePathLocked returns the path for key, which the caller must release.
func (p *port) acquirePathLocked(key pathKey) *sharedPath {
	path := p.paths[key]
	if path == nil {
		path = &sharedPath{key: key}
		p.paths[key] = path
	}
	path.refs++
	return path
}

func (p *port) releasePathLocked(path *sharedPath) {
	path.refs--
	if path.refs == 0 {
		delete(p.paths, path.key)
	}
}
