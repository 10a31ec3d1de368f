//go:build linux

package main

import (
	"io"
	"net"
	"os/exec"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// This file has the round trips in which spinning could do harm.

func (t transport) pacedRoundTrip(r *rig, size int) bench.Test {
	test := bench.PacedRoundTrip(t.stream(r), size, time.Millisecond)
	return func(d time.Duration) (bench.Sample, error) { return test(2 * d) } // a turn has few requests
}

// loadedRoundTrip makes round trips while each processor has another process that never sleeps.
func (t transport) loadedRoundTrip(r *rig, size int) bench.Test {
	test := t.roundTrip(r, size)
	return func(d time.Duration) (bench.Sample, error) {
		for range runtime.NumCPU() {
			load := exec.Command("sh", "-c", "while kill -0 $PPID; do :; done")
			check(load.Start())
			defer func() {
				check(load.Process.Kill())
				_ = load.Wait() // it reports the kill
			}()
		}
		return test(2 * d)
	}
}

// concurrentRoundTrips makes round trips on n connections at once, for two turns' time.
func concurrentRoundTrips(n int) func(transport, *rig, int) bench.Test {
	return func(t transport, r *rig, size int) bench.Test {
		s, conns := r.serve(t, smallEcho), make([]net.Conn, n)
		dial := t.dialing(s.address)
		for i := range conns {
			conns[i] = r.connect(dial)
		}
		return s.charge(func(d time.Duration) (bench.Sample, error) {
			return bench.Measure(func(sample *bench.Sample) error { return echoOnEach(conns, size, 2*d, sample) })
		})
	}
}

func echoOnEach(conns []net.Conn, size int, d time.Duration, sample *bench.Sample) error {
	var callers errgroup.Group
	var total atomic.Int64
	end := time.Now().Add(d)
	for _, c := range conns {
		callers.Go(func() (err error) {
			block, count := make([]byte, size), int64(0)
			for more := true; more; more = err == nil && time.Now().Before(end) {
				if _, err = c.Write(block); err == nil {
					_, err = io.ReadFull(c, block)
				}
				count++
			}
			total.Add(count)
			return err
		})
	}
	err := callers.Wait()
	sample.Operations, sample.Bytes = total.Load(), total.Load()*int64(size)
	return err
}
