package stream

import (
	"errors"
	"fmt"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// ErrBacklog is why a listener refuses a stream while too many wait for Accept.
var ErrBacklog = errors.New("the listener's backlog is full")

// ErrJoin is why a listener refuses a further path of a connection.
var ErrJoin = errors.New("it knows no connection that this path may join")

// refusalTag begins the private data of a rejection by a listener of ours. The
// version of our extensions and a code follow it.
const refusalTag = "RDMC"

// refusals lists the reasons by their codes.
var refusals = [...]error{
	1: verbs.ErrProtocol,
	2: ErrBacklog,
	3: verbs.ErrNoMemory,
	4: verbs.ErrNoQueuePairs,
	5: ErrJoin,
}

// Refusal returns the private data that tells a dialer why it was rejected.
func Refusal(why error) []byte {
	data := append([]byte(refusalTag), extensionVersion, 0)
	for code, err := range refusals {
		if err != nil && errors.Is(why, err) {
			data[len(data)-1] = byte(code)
		}
	}
	return data
}

// Refused returns the reason that a listener gave, if err is a rejection that
// carries one, and otherwise nil.
func Refused(err error) (why error) {
	reject, ok := errors.AsType[*verbs.RejectError](err)
	if !ok {
		return nil
	}
	rest, ours := strings.CutPrefix(string(reject.Data), refusalTag)
	if !ours || len(rest) < 2 || int(rest[1]) >= len(refusals) {
		return nil
	}
	return refusals[rest[1]]
}

// explain adds the listener's reason to a rejection that carries one. Only a
// full backlog stays matchable: the peer's shortages are not this host's.
func explain(err error) error {
	why := Refused(err)
	switch why {
	case nil:
		return err
	case ErrBacklog:
		return verbs.Transient(fmt.Errorf("%w: %w", err, why))
	}
	return fmt.Errorf("%w: the listener reports: %s", err, why.Error())
}
