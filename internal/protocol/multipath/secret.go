package multipath

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// The kinds of stream.Extension that are this package's.
const (
	kindOpen = 1
	kindJoin = 2
)

const (
	// version is the newest version of the protocol that we speak.
	version = 1

	optionStripe = 0x01
	proofLen     = 16
)

type token = [len(stream.Extension{}.Token)]byte

func randomToken() (t token) {
	rand.Read(t[:])
	return t
}

// terms are what a dialer asks for, on the path with the index first.
type terms struct {
	paths, first int
	stripe       bool
}

func (t terms) token() token {
	b := randomToken()
	b[0], b[1], b[2], b[3] = version, 0, byte(t.paths), byte(t.first)
	if t.stripe {
		b[1] |= optionStripe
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
	copy(s[copy(s[:], offer[:]):], answer[:])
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

// An id tells a listener's connections apart.
type id [4]byte

func (s *secret) id() id { return id(s.sign("id")) }

// A join token has the id, the path's index and the join's number, and then as
// much of their signature as fits. It is good for one attempt.
const joinFieldsLen = len(id{}) + 1 + 4

func (s *secret) joinToken(index int, number uint32) token {
	id := s.id()
	fields := binary.BigEndian.AppendUint32(append(id[:], byte(index)), number)
	return token(append(fields, s.sign("join", fields)...))
}

func parseJoin(t token) (conn id, index int, number uint32) {
	return id(t[:]), int(t[len(conn)]), binary.BigEndian.Uint32(t[len(conn)+1 : joinFieldsLen])
}

// proofs returns what each end sends first on a path that joins with request and
// was answered with challenge.
func (s *secret) proofs(request, challenge token) (dialer, listener []byte) {
	return s.sign("dialer", request[:], challenge[:])[:proofLen], s.sign("listener", request[:], challenge[:])[:proofLen]
}
