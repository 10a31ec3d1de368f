package conn

import (
	"context"
	"net"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
)

// An EndpointSet lets one goroutine wait on many endpoints, of any providers. The zero
// value is an empty set. It is safe for concurrent use, and must not be copied.
//
// A set needs no closing. It keeps its members from being collected as garbage for as
// long as it is reachable itself.
type EndpointSet struct {
	set endpoint.Set[*Endpoint]
}

// An EndpointEvent says what is new on one member of an [EndpointSet].
//
// Each message and each completion is counted in one event, unless it has been taken
// before that. It is not counted again, so the program can take it later, or leave that
// to another goroutine.
type EndpointEvent struct {
	Endpoint *Endpoint
	// Messages is how many more messages [Endpoint.Receive] can return without waiting.
	// A message that goes to a posted receive counts as a completion instead.
	Messages int
	// Completions is how many more completions [Endpoint.Poll] can return.
	Completions int
	// Err, if not nil, is why the endpoint has ended, as [Endpoint.Err] reports it. That
	// may be a call of Close or Abort. Such an event has no counts, and is the member's
	// last: the endpoint has left the set, and must still be closed.
	Err error
}

// Add makes e a member. Its first events report the messages and completions that it
// already has, and its end if it has ended.
//
// An endpoint can be in one set at a time. If it is in one, the error matches
// [os.ErrExist]. Add also fails during [EndpointConfig.Prepare].
func (s *EndpointSet) Add(e *Endpoint) error { return s.set.Add(e.engine, e) }

// Remove takes e out of the set, and does nothing if it is not a member. The endpoint
// keeps its messages and completions. A Wait that is in progress may still report it.
func (s *EndpointSet) Remove(e *Endpoint) { s.set.Remove(e.engine) }

// Wait waits until a member has something new, fills events, and returns their number.
// Members that do not fit come first in the next call. If ctx ends first, or has ended,
// the error matches the error of ctx, and no event is lost. Wait fails if events is empty.
// It waits even if the set is empty, since another goroutine may add a member.
//
// Several goroutines may wait at once, and each event goes to one of them. Wait allocates
// nothing, and its cost does not depend on the number of idle members.
func (s *EndpointSet) Wait(ctx context.Context, events []EndpointEvent) (int, error) {
	// Go converts a pointer to one of these types to the other, but not a slice.
	first := (*endpoint.Event[*Endpoint])(unsafe.SliceData(events))
	n, err := s.set.Wait(ctx, unsafe.Slice(first, len(events)))
	if err == nil {
		return n, nil
	}
	if err == ctx.Err() {
		err = &dial.ContextError{Err: err}
	}
	return 0, &net.OpError{Op: "wait", Err: err}
}
