//go:build !linux

package softiwarp

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// What only Linux offers.
const (
	canInspect      = false
	canSetFlowLabel = false
)

func (tcpState) inspect() (time.Duration, bool, error) { return 0, false, errors.ErrUnsupported }
func (tcpState) oddSegment() int                       { return 0 }
func connectWithLabel(uintptr, provider.Path) error    { return errors.ErrUnsupported }
func setCongestionControl(uintptr, string) error       { return errors.ErrUnsupported }
func deferPortChoice(uintptr)                          {}
func saveSYNs(uintptr)                                 {}
func classOfSYN(uintptr) qos.Class                     { return qos.DefaultClass }
