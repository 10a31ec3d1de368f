//go:build linux

package samehost

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// Calls returns the test that makes one call after another. Each sends size bytes, and
// returns how many came back. serverCPU returns the processor time that the server has used.
func Calls(size int, serverCPU func() (time.Duration, error), call func() (int, error)) bench.Test {
	checked := func() error {
		n, err := call()
		if err == nil && n != size {
			return fmt.Errorf("the reply has %d bytes of %d", n, size)
		}
		return err
	}
	return func(d time.Duration) (bench.Sample, error) {
		before, beforeErr := serverCPU()
		sample, err := bench.Measure(func(s *bench.Sample) error { return s.TimeEach(d, checked) })
		after, afterErr := serverCPU()
		sample.CPU += after - before
		sample.Bytes = sample.Operations * int64(size)
		return sample, errors.Join(beforeErr, err, afterErr)
	}
}
