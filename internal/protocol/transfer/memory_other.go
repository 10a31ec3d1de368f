//go:build !linux

package transfer

import (
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/qos"
)

// FileMemory returns size bytes of the file fd, from offset on.
func FileMemory(uintptr, int, int) (Memory, error) {
	return Memory{}, fmt.Errorf("a pool can be a file only on Linux: %w", errors.ErrUnsupported)
}

func nodeOf(*byte) qos.NUMANode { return qos.NUMANode{} }
