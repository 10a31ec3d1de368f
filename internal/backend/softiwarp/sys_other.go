//go:build !linux

package softiwarp

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
)

// Only Linux has the features in this file.
const canSetFlowLabel = false

func (tcpState) tcpInfo() (tcpInfo, error)                  { return tcpInfo{}, errors.ErrUnsupported }
func connectWithLabel(uintptr, provider.Path, uint16) error { return errors.ErrUnsupported }
func setCongestionControl(uintptr, string) error            { return errors.ErrUnsupported }
func deferPortChoice(uintptr)                               {}
func evenSegments(uintptr, provider.Path)                   {}
func saveSYNs(uintptr)                                      {}
func readSYN(uintptr) savedSYN                              { return savedSYN{} }
func (tcpState) clock() tcpClock                            { return tcpClock{} }
func (tcpState) setLimit(time.Duration)                     {}
func (tcpState) limitBackoff(time.Duration)                 {}

// segmentingOf returns how TCP will cut the next write to fd.
func segmentingOf(fd uintptr) segmenting {
	// Not every system has taken TCP's timestamps off the size that it reports.
	const timestampsLen = 12
	size, err := maxSegment(fd)
	if err != nil || size <= timestampsLen {
		return segmenting{}
	}
	return segmenting{size: size - timestampsLen}
}
