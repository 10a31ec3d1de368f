package softiwarp

import (
	"fmt"
	"math"
	"runtime"

	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	maxQueueDepth = 1 << 16
	maxSegments   = 32
	maxInline     = 4 << 20
	maxMessage    = math.MaxInt32
	// maxReadDepth and maxPrivateData are siw's limits, so that a program that
	// works here also works on siw.
	maxReadDepth   = 128
	maxPrivateData = 251

	// maxOverhead is the most that an FPDU adds to its payload. Padding is at most 3 bytes.
	maxOverhead = mpa.LengthLen + ddp.UntaggedLen + 3 + mpa.CRCLen

	minFPDU = 128
	maxFPDU = mpa.LengthLen + mpa.MaxULPDU + 2 + mpa.CRCLen
)

// Config configures a Provider. Package iwarp documents the exported fields.
type Config struct {
	DisableCRC        bool
	MPARevision       int
	MaxFPDU           int
	CongestionControl string
	DisablePortMapper bool

	// portable selects the socket and the timers that need nothing of Linux, so
	// that tests can run them on any system.
	portable bool
	// mapper replaces the process's port mapper in tests, and serves loopback too.
	mapper *portMapper
}

func (c Config) validate() error {
	switch {
	case c.MPARevision < 0 || c.MPARevision > 2:
		return fmt.Errorf("iwarp: MPARevision is %d, and must be 1 or 2", c.MPARevision)
	case c.MaxFPDU != 0 && c.MaxFPDU < minFPDU:
		return fmt.Errorf("iwarp: MaxFPDU is %d, and must be at least %d", c.MaxFPDU, minFPDU)
	case c.CongestionControl != "" && runtime.GOOS != "linux":
		return fmt.Errorf("iwarp: CongestionControl cannot be set on %s", runtime.GOOS)
	}
	return nil
}

// maxPayload returns the most payload in one FPDU, tagged or untagged.
func (c Config) maxPayload() int {
	size := maxFPDU
	if c.MaxFPDU != 0 {
		size = min(c.MaxFPDU, size)
	}
	n := (size &^ 3) - mpa.FPDULen(ddp.UntaggedLen)
	if n >= largePayload {
		return n &^ 63 // so that copies begin on cache lines
	}
	return n
}

// applyToSocket sets the options that a TCP socket needs before its first packet.
func (c Config) applyToSocket(fd uintptr) error {
	if c.CongestionControl != "" {
		return setCongestionControl(fd, c.CongestionControl)
	}
	return nil
}

// applyClass sets a socket's traffic class, if class has a DSCP.
func applyClass(fd uintptr, ipv6 bool, class qos.Class) error {
	if class.DSCP() == 0 {
		return nil
	}
	if err := setClass(fd, ipv6, class); err != nil {
		return fmt.Errorf("set the traffic class: %w", err)
	}
	return nil
}
