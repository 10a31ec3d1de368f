//go:build !linux

package softiwarp

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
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
func readSYN(uintptr) savedSYN                      { return savedSYN{} }
func (tcpState) clock() tcpClock                    { return tcpClock{} }
func (tcpState) setLimit(time.Duration)             {}
func (tcpState) limitBackoff(time.Duration)         {}
