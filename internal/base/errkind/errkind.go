// Package errkind makes the kinds of failure. It holds those that the errors of
// package provider match, since that cannot import package verbs.
package errkind

import "syscall"

// Package verbs describes these.
var (
	ErrNoListener = New("nothing is listening", syscall.ECONNREFUSED)
	ErrRejected   = New("rejected by the peer's application", syscall.ECONNREFUSED)
	ErrNoMemory   = New("out of lockable memory", syscall.ENOMEM)
)

// New returns an error that also matches what a socket would have returned.
func New(text string, errno syscall.Errno) error { return &kind{text, errno} }

type kind struct {
	text  string
	errno syscall.Errno
}

func (k *kind) Error() string        { return k.text }
func (k *kind) Is(target error) bool { return target == k.errno }
