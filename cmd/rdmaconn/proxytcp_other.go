//go:build !unix

package main

import "net"

// hasQueued reports that no connection is waiting, since there is no poll here to tell.
func hasQueued(*net.TCPListener) bool { return false }
