package conn

import (
	"context"
	"runtime"
	"unsafe"

	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
)

// An Op is a kind of [Work].
type Op uint8

// The kinds of work. Each does the same as the method of [Endpoint] with its name.
const (
	OpSend Op = iota + 1
	OpReceive
	OpWrite
	OpRead
	OpFlush
)

// String returns a name such as "send".
func (op Op) String() string { return endpoint.Op(op).String() }

// Work is one operation of an [Endpoint].
type Work struct {
	// ID is any value that the caller chooses. It is returned in the Completion.
	ID uint64
	Op Op
	// Buf, followed by the slices of More, is the local memory. The endpoint does
	// not keep the list More itself.
	Buf  []byte
	More [][]byte
	// Remote is the destination of an OpWrite, or the source of an OpRead.
	Remote Remote
	// Immediate is sent with an OpSend or an OpWrite if HasImmediate is set. Such
	// a Write uses up one of the peer's receives, as a message does.
	Immediate    uint32
	HasImmediate bool
}

// A Completion is the outcome of one [Work]. Once it is reported, the caller may
// use the work's memory again.
type Completion struct {
	// ID and Op are those of the Work.
	ID uint64
	Op Op
	// Len is the number of bytes that left the local memory, or arrived in it.
	Len int
	// Err is why the work failed. Failed work may have had some or all of its effect.
	Err error

	// The remaining fields are set only for OpReceive.

	// Immediate came with the message if HasImmediate is set.
	Immediate    uint32
	HasImmediate bool
	// Written is the size of the peer's RDMA Write, if the immediate data came with
	// one. Len is then 0.
	Written int
	// Invalidated, unless 0, is the key of an [Exposure] that the message revoked.
	Invalidated uint32
}

// Do runs one piece of work and waits for it. The error is also in the Completion.
//
// If ctx ends while the work is still waiting for room in a queue, or for a message
// to receive, the work is withdrawn and the endpoint stays open. A Send, Write or
// Read that has been posted to the device cannot be withdrawn, so the endpoint is
// ended, which [Endpoint.Err] then reports. In both cases Do's error matches the
// error of ctx, and Do returns only once the work's memory is no longer in use.
func (e *Endpoint) Do(ctx context.Context, w Work) (Completion, error) {
	defer runtime.KeepAlive(e)
	c := e.engine.Do(ctx, (*endpoint.Work)(unsafe.Pointer(&w)), w.More)
	return *(*Completion)(unsafe.Pointer(&c)), c.Err
}

// Post starts works without waiting, and does not keep the list. It accepts all of
// them, or returns an error and accepts none. Each then gets one [Completion], from
// [Endpoint.Wait] or [Endpoint.Poll], even if the endpoint fails or is closed.
// Receives complete in the order given, and so does all other work.
//
// At most 1,048,576 works can be outstanding. For memory in a [Region], these three
// calls allocate only when more works are outstanding than ever before. A software
// back end also frees memory that has gone unused for seconds, and may allocate it again.
func (e *Endpoint) Post(works ...Work) error { return e.engine.Post(engineWorks(works)) }

// Poll fills cs with the completions of posted work that are ready, and returns
// their number, which may be 0. After the last completion of an endpoint that has
// ended, it returns the cause.
func (e *Endpoint) Poll(cs []Completion) (int, error) { return e.engine.Poll(engineCompletions(cs)) }

// Wait is like [Endpoint.Poll], but waits for a completion. If ctx ends first, it
// fails with an error that matches the error of ctx, and the work continues.
func (e *Endpoint) Wait(ctx context.Context, cs []Completion) (int, error) {
	defer runtime.KeepAlive(e)
	return e.engine.Wait(ctx, engineCompletions(cs))
}

// Work and Completion are declared here for their readers, and again in the engine,
// which cannot import this package. Go does not convert between the two, because
// their fields have different named types, and copying would slow every batch. So
// the same memory is viewed as either type, and a test checks that the layouts agree.

func engineWorks(works []Work) []endpoint.Work {
	return unsafe.Slice((*endpoint.Work)(unsafe.Pointer(unsafe.SliceData(works))), len(works))
}

func engineCompletions(cs []Completion) []endpoint.Completion {
	return unsafe.Slice((*endpoint.Completion)(unsafe.Pointer(unsafe.SliceData(cs))), len(cs))
}
