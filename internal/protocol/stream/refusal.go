package stream

import (
	"errors"
	"fmt"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// ErrBacklog is why a listener refuses a stream while too many wait for Accept. It is
// what a dialer makes of any refusal that matches verbs.ErrBusy.
var ErrBacklog = fmt.Errorf("%w: its backlog is full", verbs.ErrBusy)

// ErrJoin is why a listener refuses to add a path to a multipath connection.
var ErrJoin = errors.New("it knows no connection that this path may join")

// ErrDraining is why a listener that only keeps its port for joins refuses a new stream.
var ErrDraining = errors.New("the listener is shutting down")

// ErrToken is why a listener refuses a stream that claims an upgrade.
var ErrToken = errors.New("it has no open offer of an upgrade with this token")

// ErrExcluded is why a listener refuses a stream on a TCP port that it has opened only for
// plain clients or for upgrades.
var ErrExcluded = errors.New("the listener's network, Backend or Providers leave out software iWARP")

// refusalTag begins the private data with which an rdmaconn listener rejects a
// request. The version of the extensions and a reason code follow it.
const refusalTag = "RDMC"

// refusalReasons is indexed by reason code. Code 0 gives no reason.
var refusalReasons = [...]error{
	1:  verbs.ErrProtocol,
	2:  ErrBacklog,
	3:  verbs.ErrNoMemory,
	4:  verbs.ErrNoQueuePairs,
	5:  ErrJoin,
	6:  ErrDraining,
	7:  ErrToken,
	8:  ErrExcluded,
	9:  verbs.ErrOnlyPlain,
	10: verbs.ErrOnlyLocal,
}

// Refusal returns the private data that tells a dialer why it was rejected.
func Refusal(why error) []byte {
	if errors.Is(why, verbs.ErrBusy) {
		why = ErrBacklog
	}
	data := append([]byte(refusalTag), extensionVersion, 0)
	for code, reason := range refusalReasons {
		if reason != nil && errors.Is(why, reason) {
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
	rest, tagged := strings.CutPrefix(string(reject.Data), refusalTag)
	if !tagged || len(rest) < 2 || int(rest[1]) >= len(refusalReasons) {
		return nil
	}
	return refusalReasons[rest[1]]
}

// withRefusalReason adds the listener's reason to a rejection that carries one.
// Only ErrBacklog and ErrOnlyPlain are wrapped for errors.Is. The others are text, so that
// a shortage at the peer is not mistaken for a shortage on this host.
func withRefusalReason(err error) error {
	why := Refused(err)
	switch why {
	case nil:
		return err
	case ErrBacklog:
		return verbs.ExplainRefusal(errors.Join(err, why), why.Error())
	case ErrDraining, ErrExcluded, verbs.ErrOnlyLocal:
		// This is a closed port to the caller, and so the dial goes on to other addresses.
		closed := &verbs.RejectError{Reason: verbs.RejectNoListener}
		return verbs.ExplainRefusal(verbs.AtStage(verbs.StageConnect, closed), why.Error())
	case verbs.ErrOnlyPlain:
		closed := verbs.AtStage(verbs.StageConnect, &verbs.RejectError{Reason: verbs.RejectNoListener})
		return verbs.ExplainRefusal(errors.Join(closed, why), why.Error())
	case verbs.ErrNoMemory, verbs.ErrNoQueuePairs:
		return verbs.ExplainRefusal(err, "the listener is "+why.Error())
	}
	return verbs.ExplainRefusal(err, "the listener reports: "+why.Error())
}
