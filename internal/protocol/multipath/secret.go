package multipath

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// The kinds of stream.Extension that this package uses.
const (
	kindOpen = 1 // the token opens a connection
	kindJoin = 2 // the token adds a subflow to one
)

const (
	// version is the newest version of the protocol that this package speaks.
	version = 2
	// versionWithIDs is the first in which each end's token has an endID.
	versionWithIDs = 2

	optionStripe = 0x01
	proofLen     = 16
)

type token = [len(stream.Extension{}.Token)]byte

func randomToken() (t token) {
	rand.Read(t[:])
	return t
}

// An endID is the same in the tokens of connections that can share their evidence of a
// path. Addresses do not show that, since several processes can stand behind one.
type endID [5]byte

// endIDOffset is where the tokens that open a connection have it.
const endIDOffset = 4

var processSeed = maphash.MakeSeed()

// newEndID returns an ID that is the same only for equal values in this process.
func newEndID[T comparable](v T) endID {
	return endID(binary.BigEndian.AppendUint64(nil, maphash.Comparable(processSeed, v)))
}

// ends names the two ends of a connection.
type ends struct{ dialer, listener endID }

// terms are what a dialer's offer asks for.
type terms struct {
	paths  int // how many there are
	first  int // the index of the path that carries the offer
	stripe bool
	dialer endID
}

// token encodes t. The bytes that are left over are random, for the secret.
func (t terms) token() token {
	b := randomToken()
	b[0] = version
	b[1] = 0
	if t.stripe {
		b[1] |= optionStripe
	}
	b[2] = byte(t.paths)
	b[3] = byte(t.first)
	copy(b[endIDOffset:], t.dialer[:])
	return b
}

// answerToken returns the token with which a listener accepts offer.
func answerToken(offer token, listener endID) token {
	b := randomToken()
	b[0] = min(offer[0], version)
	if b[0] >= versionWithIDs {
		copy(b[endIDOffset:], listener[:])
	}
	return b
}

func parseTerms(e stream.Extension) (t terms, ok bool) {
	t = terms{stripe: e.Token[1]&optionStripe != 0, paths: int(e.Token[2]), first: int(e.Token[3])}
	return t, e.Kind == kindOpen && e.Token[0] >= 1 && t.paths <= MaxPaths && t.first < t.paths
}

// A secret is the two tokens of a connection's first handshake.
type secret [2 * len(token{})]byte

func newSecret(offer, answer token) (s secret) {
	copy(s[:], offer[:])
	copy(s[len(offer):], answer[:])
	return s
}

// ends returns the IDs in the two tokens. Before versionWithIDs the listener's bytes are
// random, so such a connection shares its paths with no other.
func (s *secret) ends() ends {
	return ends{dialer: endID(s[endIDOffset:]), listener: endID(s[len(token{})+endIDOffset:])}
}

func (s *secret) sign(label string, parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, s[:])
	mac.Write([]byte(label))
	for _, part := range parts {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

// A connID tells a listener's connections apart.
type connID [4]byte

func (s *secret) connID() connID { return connID(s.sign("id")) }

// A join token has the connID, the path's index and the join's number, and then as
// much of their signature as fits. It is valid for one attempt.
const joinFieldsLen = len(connID{}) + 1 + 4

func (s *secret) joinToken(index int, number uint32) token {
	id := s.connID()
	fields := binary.BigEndian.AppendUint32(append(id[:], byte(index)), number)
	return token(append(fields, s.sign("join", fields)...))
}

func parseJoin(t token) (id connID, index int, number uint32) {
	return connID(t[:]), int(t[len(id)]), binary.BigEndian.Uint32(t[len(id)+1 : joinFieldsLen])
}

// proofs returns what each end sends first on a subflow that joins with request and
// was answered with challenge.
func (s *secret) proofs(request, challenge token) (dialer, listener []byte) {
	dialer = s.sign("dialer", request[:], challenge[:])[:proofLen]
	listener = s.sign("listener", request[:], challenge[:])[:proofLen]
	return dialer, listener
}
