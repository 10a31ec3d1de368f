//go:build !linux || !(amd64 || arm64) || !(cgo || rdmadevice)

package umad

import "fmt"

var errUnsupported = fmt.Errorf("%w: that takes Linux, and a build with cgo or -tags rdmadevice", ErrUnavailable)

// A Port cannot be opened in this build.
type Port struct{}

// Open fails in this build.
func Open(string, int) (*Port, error) { return nil, errUnsupported }

// Send fails in this build.
func (*Port) Send([]byte) error { return errUnsupported }

// Receive fails in this build.
func (*Port) Receive() ([]byte, error) { return nil, errUnsupported }

// Reports fails in this build.
func (*Port) Reports() error { return errUnsupported }

// Close fails in this build.
func (*Port) Close() error { return errUnsupported }
