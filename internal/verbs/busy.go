package verbs

import (
	"bytes"
	"errors"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/errkind"
)

// ErrBusy means that a listener has no room for a request now. It is [Retryable].
var ErrBusy = Transient(errkind.New("the listener is busy", syscall.ECONNREFUSED))

// BusyData is the private data of a rejection that says [ErrBusy] to any kind of
// dialer. rdma_reject cannot give a reason of its own, so the data is all there is.
// It begins as a stream's refusal for a full backlog does. The rest keeps it apart
// from the data with which an application rejects an endpoint.
const BusyData = "RDMC\x01\x02rdmaconn: listener busy"

// IsBusyData reports whether data is [BusyData], with any padding of zeros.
func IsBusyData(data []byte) bool { return string(bytes.TrimRight(data, "\x00")) == BusyData }

// ExplainBusy makes err match [ErrBusy] if it is a rejection with [BusyData]. That
// data is then removed, because the peer's application did not send it.
func ExplainBusy(err error) error {
	reject, ok := errors.AsType[*RejectError](err)
	if !ok || !IsBusyData(reject.Data) {
		return err
	}
	reject.Data = nil
	return ExplainRefusal(errors.Join(err, ErrBusy), ErrBusy.Error()+": its backlog is full")
}

// DescriptorShortage returns EMFILE or ENFILE if err matches it, and otherwise nil.
func DescriptorShortage(err error) error {
	for _, errno := range []syscall.Errno{syscall.EMFILE, syscall.ENFILE} {
		if errors.Is(err, errno) {
			return errno
		}
	}
	return nil
}

// LacksRoom reports whether err is a reason to reject a request with [BusyData].
func LacksRoom(err error) bool { return errors.Is(err, ErrBusy) || DescriptorShortage(err) != nil }

// NextShortageDelay returns how long a listener waits before it looks for a free
// descriptor again. previous is the last wait, or zero.
func NextShortageDelay(previous time.Duration) time.Duration {
	return backoff.Next(previous, 5*time.Millisecond, 250*time.Millisecond)
}

// An earlyRequest is a Request whose handshake began some time before Next returned it.
type earlyRequest interface{ Began() time.Time }

// HandshakeBegan returns when req's handshake began, if its back end knows. Otherwise
// it returns the present time.
func HandshakeBegan(req Request) time.Time {
	if r, ok := req.(earlyRequest); ok {
		return r.Began()
	}
	return time.Now()
}
