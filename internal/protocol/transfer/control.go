package transfer

import (
	"bufio"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Stream is a session's control stream. Exactly one of its fields is set.
type Stream struct {
	Single *stream.Conn
	Multi  *multipath.Conn
}

type abortable interface {
	io.ReadWriter
	Abort()
}

func (s Stream) conn() abortable {
	if s.Multi != nil {
		return s.Multi
	}
	return s.Single
}

// Abort ends the stream without waiting for its peer.
func (s Stream) Abort() { s.conn().Abort() }

// paths describes the stream's paths. A single one works for as long as its stream does.
func (s Stream) paths() []multipath.PathStatus {
	if s.Multi != nil {
		return s.Multi.Status().Paths
	}
	only := multipath.PathStatus{Path: s.Single.Info().Path, State: multipath.Active}
	only.RoundTrip = s.Single.Delivery().MinRoundTrip
	return []multipath.PathStatus{only}
}

// roundTrip returns the longest round trip of the paths that work, or zero if none is known.
func (s Stream) roundTrip() (longest time.Duration) {
	for _, p := range s.paths() {
		if p.State.Works() {
			longest = max(longest, p.RoundTrip)
		}
	}
	return longest
}

// An inbox reads control messages.
type inbox struct {
	r       *bufio.Reader
	maxBody uint32
	header  [headerLen]byte
}

func newInbox(s Stream, maxBody uint32) *inbox {
	return &inbox{r: bufio.NewReaderSize(s.conn(), 1024), maxBody: maxBody}
}

func (in *inbox) next() (h header, body []byte, err error) {
	if err := in.read(in.header[:]); err != nil {
		return header{}, nil, err
	}
	h, n := parseHeader(&in.header)
	if n > in.maxBody {
		return header{}, nil, violation("a message of %d bytes, or is not a node of package transfer", n)
	}
	body = make([]byte, n)
	return h, body, in.read(body)
}

func (in *inbox) read(b []byte) error {
	_, err := io.ReadFull(in.r, b)
	if err == io.EOF || err == io.ErrUnexpectedEOF {
		return fmt.Errorf("%w: it closed the control stream", verbs.ErrDisconnected)
	}
	return err
}

// An outbox holds control messages until its goroutine has written them, so that they can be
// sent with a lock held, and to a peer that is not reading.
type outbox struct {
	mu      sync.Mutex
	changed sync.Cond
	queued  []byte
	closed  bool
}

func newOutbox() *outbox {
	o := new(outbox)
	o.changed.L = &o.mu
	return o
}

func (o *outbox) send(h header, body []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.closed {
		o.queued = appendMessage(o.queued, h, body)
		o.changed.Broadcast()
	}
}

// awaitRoom waits until the peer has taken most of what was sent, or the outbox is closed.
func (o *outbox) awaitRoom() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.queued) > maxUnread && !o.closed {
		o.changed.Wait()
	}
}

// close makes the outbox take no more messages. Those that it has are still written.
func (o *outbox) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
	o.changed.Broadcast()
}

// writeTo writes the messages until the outbox is closed and empty, or w fails.
func (o *outbox) writeTo(w io.Writer) {
	defer o.close()
	const maxSpare = 64 << 10
	var batch []byte
	for {
		batch = o.swap(batch[:0])
		if len(batch) == 0 {
			return
		}
		if _, err := w.Write(batch); err != nil {
			return // the reader learns why
		}
		if cap(batch) > maxSpare {
			batch = nil
		}
	}
}

// swap waits for messages, and returns them in exchange for an empty buffer.
func (o *outbox) swap(empty []byte) (batch []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.queued) == 0 && !o.closed {
		o.changed.Wait()
	}
	batch, o.queued = o.queued, empty
	o.changed.Broadcast()
	return batch
}

// sayBye sends the last message of s. The peer aborts the stream when it has read that, and if it
// is slow to, this end does. The caller stops the timer once its reader has failed.
func (o *outbox) sayBye(s Stream, reason uint8) *time.Timer {
	o.send(header{kind: kindBye, code: reason}, nil)
	o.close()
	return time.AfterFunc(cancelGrace+graceRoundTrips*s.roundTrip(), s.Abort)
}
