package provider

import (
	"fmt"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/base/errkind"
)

// A Stage is a step in opening a connection, as errors and traces name it.
type Stage string

// The stages. A back end skips those that it does not need, and later versions
// may add more.
const (
	StageLookup  Stage = "look up host"    // host name to IP addresses
	StagePaths   Stage = "select path"     // conn.Dialer.Paths
	StageAddress Stage = "resolve address" // IP address to device and link address
	StageRoute   Stage = "resolve route"   // link address to route
	StageQP      Stage = "create queue pair"
	StageMemory  Stage = "register memory"
	StageConnect Stage = "connect" // the dialer's handshake
	StageAccept  Stage = "accept"  // the listener's handshake
	StageBind    Stage = "bind"    // binding the local port
)

// A StageError says at which stage a failure happened.
type StageError struct {
	Stage Stage
	Err   error
}

// Error returns the stage and the cause.
func (e *StageError) Error() string { return string(e.Stage) + ": " + e.Err.Error() }

// Unwrap returns Err.
func (e *StageError) Unwrap() error { return e.Err }

// Reasons for a rejection, numbered as InfiniBand's connection manager numbers them.
// On iWARP, a closed TCP port gives RejectNoListener, and a refused handshake gives
// RejectApplication.
const (
	RejectNoListener  = 8  // nothing listens on the port
	RejectStale       = 10 // the peer remembers an earlier connection
	RejectApplication = 28 // the peer's application refused
)

// A RejectError is a peer's refusal to connect. It matches syscall.ECONNREFUSED.
type RejectError struct {
	// Reason says why the peer refused, such as [RejectNoListener].
	Reason int
	// Data is the private data that the peer sent with the rejection.
	Data []byte
}

// otherRejections are the reasons besides the named ones that Linux and this library give.
var otherRejections = map[int]string{
	4:  "the peer gave up waiting",
	12: "the peer cannot send to this address, for want of a route or a GID",
	26: "the MTU is too large",
}

// Error gives the reason in words, or else as a number. It leaves out Data.
func (e *RejectError) Error() string {
	why, known := otherRejections[e.Reason]
	switch {
	case e.Reason == RejectNoListener:
		why = errkind.ErrNoListener.Error()
	case e.Reason == RejectStale:
		why = "the peer remembers a stale connection"
	case e.Reason == RejectApplication:
		why = errkind.ErrRejected.Error()
	case !known:
		why = fmt.Sprintf("rejected by the peer's connection manager (reason %d)", e.Reason)
	}
	return "connection refused: " + why
}

// Is matches ECONNREFUSED. Depending on Reason, it also matches conn.ErrNoListener or
// conn.ErrRejected.
func (e *RejectError) Is(target error) bool {
	return target == syscall.ECONNREFUSED ||
		(target == errkind.ErrNoListener && e.Reason == RejectNoListener) ||
		(target == errkind.ErrRejected && e.Reason == RejectApplication)
}

// A MemoryLimitError says that memory could not be registered with a device. Registering
// locks memory into RAM, and the process would have gone over its limit on that.
type MemoryLimitError struct {
	// Limit, Used and Need are in bytes.
	Limit, Used, Need int64
}

// Error gives the figures and the remedy.
func (e *MemoryLimitError) Error() string {
	return fmt.Sprintf("%v: the limit is %d KiB, %d KiB are in use and %d KiB more are needed; "+
		"raise it with ulimit -l, or grant CAP_IPC_LOCK",
		errkind.ErrNoMemory, e.Limit>>10, e.Used>>10, (e.Need+1023)>>10)
}

// Unwrap returns conn.ErrNoMemory.
func (e *MemoryLimitError) Unwrap() error { return errkind.ErrNoMemory }

// A SizeError is a message or private data over its limit. It matches
// syscall.EMSGSIZE.
type SizeError struct {
	// What names the thing that is too long.
	What string
	// Size and Limit are in bytes.
	Size, Limit int
}

// Error names the thing, its size and the limit.
func (e *SizeError) Error() string {
	return fmt.Sprintf("%s of %d bytes is over the limit of %d", e.What, e.Size, e.Limit)
}

// Is matches EMSGSIZE.
func (e *SizeError) Is(target error) bool { return target == syscall.EMSGSIZE }
