package multipath

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// The kinds of stream.Extension that this package uses.
const (
	kindOpen = 1 // the token opens a connection
	kindJoin = 2 // the token adds a subflow to one
)

const (
	// version is the newest version of the protocol that this package speaks.
	version = 1

	optionStripe = 0x01
	proofLen     = 16
)

type token = [len(stream.Extension{}.Token)]byte

func randomToken() (t token) {
	rand.Read(t[:])
	return t
}

// terms are what a dialer's offer asks for.
type terms struct {
	paths  int // how many there are
	first  int // the index of the path that carries the offer
	stripe bool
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
