//go:build !unix

package rawconn

import "io"

// These systems have no socket pairs, and connection pools do not check on them.

func lendReadable([]byte, bool, func(uintptr)) (int, error) { return 0, ErrNoSocket }
func lendWritable(io.Writer, func(uintptr)) (int64, error)  { return 0, ErrNoSocket }
