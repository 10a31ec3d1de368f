//go:build !linux

package softiwarp

import (
	"errors"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Only Linux has the features in this file.
const (
	hasTCPInfo      = false
	canSetFlowLabel = false
)

func (tcpState) tcpInfo() (tcpInfo, error)          { return tcpInfo{}, errors.ErrUnsupported }
func (tcpState) unalignedMSS() int                  { return 0 }
func connectWithLabel(uintptr, provider.Path) error { return errors.ErrUnsupported }
func setCongestionControl(uintptr, string) error    { return errors.ErrUnsupported }
func deferPortChoice(uintptr)                       {}
func saveSYNs(uintptr)                              {}
func classOfSYN(uintptr) qos.Class                  { return qos.DefaultClass }
