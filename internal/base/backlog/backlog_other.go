//go:build !unix

package backlog

import "net"

// HasQueued reports that no connection is waiting, since there is no poll here to tell.
func HasQueued(*net.TCPListener) bool { return false }
