//go:build !unix

package softiwarp

import (
	"errors"
	"syscall"
)

const canPeek = false

func peek(syscall.RawConn, []byte) (int, error) { return 0, errors.ErrUnsupported }
func hasInput(syscall.RawConn) bool             { return false }
