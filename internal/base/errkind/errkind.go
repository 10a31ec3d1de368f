// Package errkind makes sentinel errors that also match an errno. It holds the
// sentinels that package provider needs, because provider cannot import verbs.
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
