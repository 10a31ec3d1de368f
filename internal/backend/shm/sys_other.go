//go:build !linux

package shm

import (
	"context"
	"fmt"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// errUnsupported is why shared memory cannot be used on this system. The Provider returns it
// before anything below is called.
var errUnsupported = fmt.Errorf("%w: shared memory needs Linux", verbs.ErrHostHasNone)

func newSegment() (segment, int, error)    { return nil, -1, errUnsupported }
func checkSegment(int) error               { return errUnsupported }
func mapSegment(int) (segment, error)      { return nil, errUnsupported }
func (segment) unmap()                     {}
func discardPages([]byte)                  {}
func closeFD(int)                          {}
func listenSocket(string) (*socket, error) { return nil, errUnsupported }
func dialSocket(string) (*socket, error)   { return nil, errUnsupported }
func refuseDescriptors(int)                {}
func descriptorLimit() uint64              { return 0 }
func fileID(os.FileInfo) string            { return "" }

func withSocketFile(string, func(string) error) error { return errUnsupported }

func (*socket) isQuiet() bool                                { return false }
func (*socket) accept(context.Context) (*socket, error)      { return nil, errUnsupported }
func (*socket) send([]byte, int) error                       { return errUnsupported }
func (*socket) receive(context.Context) ([]byte, int, error) { return nil, -1, errUnsupported }
func (*socket) ring()                                        {}
func (*socket) hungUp() bool                                 { return true }
func (*socket) discardBells()                                {}
