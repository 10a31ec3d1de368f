package shm

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An offer is a Unix socket that serves one connection. Its name is random, and it is bound
// before the name is sent, so no other process can take the name first. Any process can see
// it after that, so the dialer shows a token. The name comes free if the listener dies, so
// the listener shows a proof.

const (
	// askTag begins the text with which a dialer asks. The rest is the newest version that it
	// speaks, the address that it dialed, and the ID of its directory.
	askTag = verbs.AskTag
	// offerTag begins the private data of a rejection that makes an offer.
	offerTag = "rdmaconn-shm:"
	// flagInDir means that the offer's socket is in the directory, and is not abstract.
	flagInDir = 0x01
	// noDir is the ID of the directory of an end that has none.
	noDir = "-"
)

var errNotDirect = errors.New("the two ends are not directly connected in one network namespace, " +
	"and share no shm.Config.Dir")

type offer struct {
	inDir              bool
	name, token, proof secret
	// dialer and listener are the addresses of the request that asked, as the listener saw them.
	dialer, listener netip.AddrPort
}

func (o *offer) marshal() []byte {
	b := append([]byte(offerTag), version, 0)
	if o.inDir {
		b[len(b)-1] = flagInDir
	}
	b = append(append(append(b, o.name[:]...), o.token[:]...), o.proof[:]...)
	return fmt.Appendf(b, "%v %v", withoutZone(o.dialer), withoutZone(o.listener))
}

// parseOffer reads what follows offerTag.
func parseOffer(b []byte) (offer, error) {
	const secrets, n = 2, len(secret{})
	if len(b) < secrets+3*n || b[0] != version {
		return offer{}, violation("an offer that is not version %d of shared memory's", version)
	}
	o := offer{inDir: b[1]&flagInDir != 0}
	b = b[secrets:]
	o.name, o.token, o.proof = secret(b), secret(b[n:]), secret(b[2*n:])
	dialer, listener, _ := bytes.Cut(b[3*n:], []byte(" "))
	if o.dialer.UnmarshalText(dialer) != nil || o.listener.UnmarshalText(listener) != nil {
		return offer{}, violation("an offer with a malformed address")
	}
	return o, nil
}

// withoutZone returns the form in which the two ends compare addresses.
func withoutZone(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}

// socketName returns the name of o's socket. A peer chooses only its digits.
func (p Provider) socketName(o *offer) string {
	name := "rdmaconn-" + hex.EncodeToString(o.name[:])
	if o.inDir {
		return filepath.Join(p.config.Dir, name)
	}
	return "@" + name
}

// Ask implements verbs.LocalProvider. The text is printable, so that a server of another
// protocol cannot take it for a command.
func (p Provider) Ask(remote netip.AddrPort) (string, error) {
	if p.config.Dir == "" && !netinfo.IsOwn(remote.Addr()) {
		return "", verbs.ErrNotLocal
	}
	dir, err := p.dirID()
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%s%d %v %s;", askTag, version, withoutZone(remote), dir), nil
}

// parseAsk returns the address and the directory of a request's private data, if that asks.
func parseAsk(privateData []byte) (dialed, dir string, ok bool) {
	_, rest, tagged := bytes.Cut(privateData, []byte(askTag))
	text, _, ended := bytes.Cut(rest, []byte(";"))
	if !tagged || !ended {
		return "", "", false
	}
	// Every version speaks the first, and a later one may add fields.
	fields := strings.Fields(string(text))
	if len(fields) < 3 {
		return "", "", false
	}
	return fields[1], fields[2], true
}

// Offer implements verbs.LocalProvider.
func (p Provider) Offer(req verbs.Request) (verbs.AwaitClaim, error) {
	dialed, dialersDir, asks := parseAsk(req.Params().PrivateData)
	if !asks {
		return nil, nil //nolint:nilnil // as the interface says
	}
	o := new(offer)
	if dialersDir != noDir || errUnsupported != nil {
		dir, err := p.dirID()
		if err != nil {
			return nil, err
		}
		o.inDir = dir == dialersDir
	}
	o.listener, o.dialer = req.Addrs()
	if !o.inDir && !isDirect(req, dialed) {
		return nil, errNotDirect
	}
	for _, s := range []*secret{&o.name, &o.token, &o.proof} {
		rand.Read(s[:])
	}
	sock, err := p.openOffer(o)
	if err != nil {
		return nil, err
	}
	_ = req.Reject(o.marshal()) // if the dialer has gone, the offer only expires
	return func(ctx context.Context) (verbs.Request, error) {
		defer p.closeOffer(o, sock)
		return p.awaitClaim(ctx, o, sock)
	}, nil
}

// isDirect reports whether req seems to have come from this network namespace, with no NAT
// or proxy on the way. The dialer checks the rest.
func isDirect(req verbs.Request, dialed string) bool {
	local, remote := req.Addrs()
	if relayed, ok := req.(verbs.RelayedRequest); ok && relayed.Relayed() {
		return false
	}
	return withoutZone(local).String() == dialed && netinfo.IsOwn(remote.Addr())
}

// offerData returns what follows offerTag in a rejection, and reports whether that is there.
func offerData(outcome error) ([]byte, bool) {
	reject, ok := errors.AsType[*verbs.RejectError](outcome)
	if !ok {
		return nil, false
	}
	return bytes.CutPrefix(reject.Data, []byte(offerTag))
}

// IsOffer implements verbs.LocalProvider.
func (Provider) IsOffer(outcome error) bool {
	_, ok := offerData(outcome)
	return ok
}

// Claim implements verbs.LocalProvider.
func (p Provider) Claim(rejection error, local, remote netip.AddrPort) (verbs.Provider, error) {
	o, err := p.offerIn(rejection, local, remote)
	if err != nil {
		return nil, err
	}
	return claimer{p, o}, nil
}

// offerIn returns the offer in a rejection, with the addresses as this end sees them.
func (p Provider) offerIn(rejection error, local, remote netip.AddrPort) (*offer, error) {
	data, _ := offerData(rejection)
	o, err := parseOffer(data)
	switch {
	case err != nil:
		return nil, err
	case o.inDir && p.config.Dir == "":
		return nil, violation("an offer in a directory, which was not asked for")
	case !o.inDir && (o.dialer != withoutZone(local) || o.listener != withoutZone(remote)):
		return nil, errNotDirect
	}
	o.dialer, o.listener = netip.AddrPortFrom(local.Addr().Unmap(), local.Port()), remote
	return &o, nil
}
