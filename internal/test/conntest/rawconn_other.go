//go:build !unix

package conntest

import "testing"

func checkRawConn(t *testing.T, _ Setup) { t.Skip("a stream lends a socket only on Unix") }
