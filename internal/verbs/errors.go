package verbs

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/base/errkind"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The kinds of failure. A back end wraps one of them with what it knows, as in
// fmt.Errorf("%w: no acknowledgement for %v", ErrPeerLost, d). It never wraps
// syscall.ETIMEDOUT or io.EOF: callers take the first for a temporary error
// and the second for an orderly end.
var (
	// ErrNoDevice means that the provider has nothing that serves the address.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrHostHasNone is the ErrNoDevice of a provider that has no port on this host at
	// all. A failed dial mentions it only if no other provider has a reason to give.
	ErrHostHasNone = fmt.Errorf("%w", ErrNoDevice)
	// ErrNoAddress is the ErrNoDevice for a local address that the host lacks. See [NoAddress].
	ErrNoAddress = fmt.Errorf("%w", ErrNoDevice)
	// ErrUnusable is the ErrNoDevice of a device that carries the address, but that this
	// process cannot use. See [Unusable].
	ErrUnusable = fmt.Errorf("%w", ErrNoDevice)
	// ErrNoFreePort matches the errors of [NoFreePort].
	ErrNoFreePort = errors.New("no local port is free")
	// ErrUnreachable means that the peer could not be found or did not answer.
	ErrUnreachable = errkind.New("peer unreachable", syscall.EHOSTUNREACH)
	// ErrNoListener matches a *RejectError that no application made.
	ErrNoListener = errkind.ErrNoListener
	// ErrRejected matches a *RejectError that the peer's application made.
	ErrRejected = errkind.ErrRejected
	// ErrPeerLost means that an open connection's peer fell silent or vanished.
	ErrPeerLost = errkind.New("peer lost", syscall.ECONNRESET)
	// ErrDisconnected means that the peer, or its kernel, ended the connection.
	ErrDisconnected = errkind.New("peer disconnected", syscall.ECONNRESET)
	// ErrDeviceRemoved means that the local device has gone.
	ErrDeviceRemoved = errkind.New("RDMA device removed", syscall.ENODEV)
	// ErrNoMemory matches a *MemoryLimitError.
	ErrNoMemory = errkind.ErrNoMemory
	// ErrNoQueuePairs means that the device, or the cgroup, has no more queue
	// pairs or other objects to give.
	ErrNoQueuePairs = errors.New("out of queue pairs")
	// ErrAccess means that one end named memory with a wrong key, out of range
	// or without the right. Both ends get it where the wire tells them.
	ErrAccess = errkind.New("remote memory access refused", syscall.EACCES)
	// ErrProtocol means that one end broke the protocol: a bad CRC or header,
	// a message too long for its receive, or one with no receive at all.
	ErrProtocol = errors.New("protocol error")
	// ErrStalePath means that a path found earlier no longer exists.
	ErrStalePath = errors.New("path no longer exists")
	// ErrForeignDomain means that a protection domain is another device's.
	ErrForeignDomain = errors.New("protection domain belongs to another device")
)

type (
	// StageError says which stage of connecting failed.
	StageError = provider.StageError
	// RejectError is a peer's refusal.
	RejectError = provider.RejectError
	// MemoryLimitError is a lack of lockable memory.
	MemoryLimitError = provider.MemoryLimitError
	// SizeError is a size over its limit.
	SizeError = provider.SizeError
)

// Reasons for a rejection.
const (
	RejectNoListener  = provider.RejectNoListener
	RejectStale       = provider.RejectStale
	RejectApplication = provider.RejectApplication
)

// AtStage labels err with stage, unless it is nil or has a label.
func AtStage(stage Stage, err error) error {
	if _, labelled := errors.AsType[*StageError](err); err == nil || labelled {
		return err
	}
	return &StageError{Stage: stage, Err: err}
}

// CheckSize returns a *SizeError if size is over limit.
func CheckSize(what string, size, limit int) error {
	if size > limit {
		return &SizeError{What: what, Size: size, Limit: limit}
	}
	return nil
}

// NoFreePort returns the error for an errno that, in the call that gave it, means
// that the system could not choose a local port.
func NoFreePort(errno error) error {
	return fmt.Errorf("%w (%w); %s", ErrNoFreePort, errno, ShortageRemedy(ErrNoFreePort))
}

// NoAddress returns an error that is formatted as by fmt.Errorf, and matches ErrNoAddress.
// Its text does not speak of devices, because they are not the cause.
func NoAddress(format string, args ...any) error {
	return &annotated{err: fmt.Errorf(format, args...), kind: ErrNoAddress}
}

// Unusable makes err match ErrUnusable if it matches ErrNoDevice. Its text stays the same.
func Unusable(err error) error {
	if !errors.Is(err, ErrNoDevice) {
		return err
	}
	return &annotated{err: err, kind: ErrUnusable}
}

// An annotated error wraps err. It also matches kind, unless that is nil, and has text in
// place of err's, unless that is empty.
type annotated struct {
	err, kind error
	text      string
}

func (a *annotated) Unwrap() error        { return a.err }
func (a *annotated) Is(target error) bool { return errors.Is(a.kind, target) }

func (a *annotated) Error() string {
	if a.text != "" {
		return a.text
	}
	return a.err.Error()
}

// These kinds record what this file has done to an error.
var (
	errHasRemedy = errors.New("has its remedy")
	errTransient = errors.New("transient")
)

// ExplainRefusal returns an error that matches what rejection does, and whose text
// leads with why in place of blaming the peer's application.
func ExplainRefusal(rejection error, why string) error {
	text := why + " (connection refused)"
	if staged, ok := errors.AsType[*StageError](rejection); ok {
		text = string(staged.Stage) + ": " + text
	}
	return &annotated{err: rejection, text: text}
}

// ExplainShortage adds the remedy to an error that matches EMFILE or ENFILE, and returns
// any other as it is.
func ExplainShortage(err error) error {
	if errors.Is(err, errHasRemedy) || DescriptorShortage(err) == nil {
		return err
	}
	return &annotated{err: err, kind: errHasRemedy, text: err.Error() + "; " + ShortageRemedy(err)}
}

// ShortageRemedy returns what to do if err is due to a lack of descriptors or of local
// ports. Otherwise it returns "".
func ShortageRemedy(err error) string {
	switch {
	case errors.Is(err, syscall.EMFILE):
		return "raise ulimit -n"
	case errors.Is(err, syscall.ENFILE):
		return "raise the sysctl fs.file-max"
	case errors.Is(err, ErrNoFreePort):
		return "close connections, or widen net.ipv4.ip_local_port_range"
	}
	return ""
}

// A WaitError is a timeout or a cancellation, with what the back end knows of the wait
// that it ended. A caller that has a better reason than Err uses [KeepDetail].
type WaitError struct {
	Err    error
	Detail string
}

func (e *WaitError) Error() string { return e.Err.Error() + ": " + e.Detail }
func (e *WaitError) Unwrap() error { return e.Err }

// KeepDetail returns reason, with the Detail of err if that is a *WaitError.
func KeepDetail(err, reason error) error {
	if wait, ok := errors.AsType[*WaitError](err); ok {
		return &WaitError{Err: reason, Detail: wait.Detail}
	}
	return reason
}

// Transient marks err as one that may not happen on another attempt, such as an
// address resolution that timed out.
func Transient(err error) error { return &annotated{err: err, kind: errTransient} }

// Retryable reports whether a new queue pair might connect where one failed
// with err: it is Transient, or a rejection as stale.
func Retryable(err error) bool {
	if reject, ok := errors.AsType[*RejectError](err); ok && reject.Reason == RejectStale {
		return true
	}
	return errors.Is(err, errTransient)
}
