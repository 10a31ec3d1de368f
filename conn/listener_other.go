//go:build !unix

package conn

import "os"

// keepNonblocking has nothing to do on this system.
func keepNonblocking(file *os.File, err error) (*os.File, error) { return file, err }
