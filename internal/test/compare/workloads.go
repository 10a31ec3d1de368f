//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

func (t transport) stream(r *rig) net.Conn {
	return r.connect(t.dialing(r.serve(t, benchStreams).address))
}

func (t transport) roundTrip(r *rig, size int) bench.Test { return bench.RoundTrip(t.stream(r), size) }
func (t transport) bulk(r *rig, size int) bench.Test      { return bench.Bulk(t.stream(r), size) }
func (t transport) sends(r *rig, size int) bench.Test {
	return t.endpoint(r, size).Pipeline(conn.OpSend)
}
func (t transport) reads(r *rig, size int) bench.Test {
	return t.endpoint(r, size).Pipeline(conn.OpRead)
}
func (t transport) writes(r *rig, size int) bench.Test {
	return t.endpoint(r, size).Pipeline(conn.OpWrite)
}

// distinctWrites goes round eight blocks, which are as much memory as the pages of a transfer.
func (t transport) distinctWrites(r *rig, size int) bench.Test {
	return t.endpoint(r, 8*size).WriteParts(size)
}

// pages writes scattered pages by transfers. It counts operations of the measurement's size, so that
// its rate can be compared with that of larger blocks.
func (t transport) pages(pageSize, callers int) func(*rig, int) bench.Test {
	return func(r *rig, size int) bench.Test {
		control := r.connect(tcp.dialing(r.serve(t, benchTransfers).address))
		node := must(t.listenNode())
		r.cleanup(func() { check(node.Close()) })
		transfers := must(bench.NewTransfers(context.Background(), node, control))
		test := must(transfers.Lease(pageSize)).Test(conn.OpWrite, callers)
		return func(d time.Duration) (bench.Sample, error) {
			sample, err := test(d)
			sample.Operations = sample.Bytes / int64(size)
			return sample, err
		}
	}
}

func (t transport) endpoint(r *rig, size int) *bench.Endpoint {
	address := r.serve(t, benchEndpoints).address
	e := must(bench.DialEndpoint(context.Background(), t.dialer(), t.Network, address, size, false))
	r.cleanup(e.Abort)
	return e
}

// dials opens connections one after another. The server has accepted and closed
// each before the next.
func (t transport) dials(r *rig, _ int) bench.Test { return t.cycles(r, hangUp) }

// requests is like dials, with a byte each way on each connection. A listener needs that
// to know a plain client at once.
func (t transport) requests(r *rig, _ int) bench.Test { return t.cycles(r, answer) }

func (t transport) cycles(r *rig, service service) bench.Test {
	s, buf := r.serve(t, service), make([]byte, 1)
	dial := t.dialing(s.address)
	cycle := func() error {
		c, err := dial()
		if err != nil {
			return err
		}
		if service == answer {
			_, writeErr := c.Write([]byte{'?'})
			if _, err := c.Read(buf); err != nil || writeErr != nil {
				return fmt.Errorf("no answer: %w", errors.Join(writeErr, err))
			}
		}
		if _, err := c.Read(buf); err != io.EOF {
			return fmt.Errorf("no end of the stream: %w", err)
		}
		return c.Close()
	}
	return s.charge(func(d time.Duration) (bench.Sample, error) {
		return bench.Measure(func(sample *bench.Sample) error { return sample.Repeat(d, cycle) })
	})
}

// crowd has n connections write at once. It counts what the server reads while
// all of them are busy, for five turns' time, and prints the least that one got.
func (t transport) crowd(n int) func(*rig, int) bench.Test {
	return func(r *rig, size int) bench.Test {
		s, block, conns := r.serve(t, sink), make([]byte, size), make([]net.Conn, n)
		for i := range conns {
			conns[i] = r.connect(t.dialing(s.address))
		}
		var least []float64
		r.cleanup(func() {
			fmt.Printf("\nthe slowest of %d on %s had %.2f of its fair share\n", n, t.name(), bench.Quantile(least, 0.5))
		})
		var written atomic.Int64
		return func(d time.Duration) (bench.Sample, error) {
			var writers errgroup.Group
			var stop atomic.Bool
			for _, c := range conns {
				writers.Go(func() (err error) {
					for ; err == nil && !stop.Load(); written.Add(int64(size)) {
						_, err = c.Write(block)
					}
					return err
				})
			}
			time.Sleep(2 * d)
			before := s.report()
			var got []int64
			sample, _ := bench.Measure(func(sample *bench.Sample) error {
				time.Sleep(5 * d)
				after := s.report()
				sample.CPU, got = after.CPU-before.CPU, after.Received
				return nil
			})
			for i, had := range before.Received {
				got[i] -= had
			}
			sample.Bytes = sum(got)
			sample.Operations = sample.Bytes / int64(size)
			least = append(least, float64(slices.Min(got)*int64(n))/float64(sample.Bytes))

			stop.Store(true)
			err := writers.Wait()
			for err == nil && sum(s.report().Received) < written.Load() {
				time.Sleep(d / 10)
			}
			return sample, err
		}
	}
}

func sum(counts []int64) (total int64) {
	for _, n := range counts {
		total += n
	}
	return total
}

// pinned keeps the server on processor 0, and this process on the one given.
func pinned(here int, start func(*rig, int) bench.Test) func(*rig, int) bench.Test {
	return func(r *rig, size int) bench.Test {
		var all, theirs, ours unix.CPUSet
		check(unix.SchedGetaffinity(0, &all))
		theirs.Set(0)
		ours.Set(here)
		runtime.LockOSThread() // so that the server inherits the setting
		defer runtime.UnlockOSThread()
		confine(&theirs)
		defer confine(&ours)
		r.cleanup(func() { confine(&all) })
		return start(r, size)
	}
}

func confine(to *unix.CPUSet) {
	for _, thread := range must(os.ReadDir("/proc/self/task")) {
		_ = unix.SchedSetaffinity(must(strconv.Atoi(thread.Name())), to) // it may have ended
	}
}

// usedConnections returns n connections to a server that echoes. All have carried 32 KiB
// each way, and one in a hundred 16 MiB.
func (r *rig) usedConnections(dial func() (net.Conn, error), n int) []net.Conn {
	conns, data := make([]net.Conn, n), make([]byte, 16<<20)
	for i := range conns {
		c, size := r.connect(dial), 32<<10
		if i%100 == 0 {
			size = len(data)
		}
		go func() { must(c.Write(data[:size])) }()
		must(io.CopyN(io.Discard, c, int64(size)))
		conns[i] = c
	}
	return conns
}

// idleSettleTime is how long idle connections have to give their memory back.
const idleSettleTime = 5 * time.Second

// idle measures a server that has a blocked read on each of n used connections.
// Nothing tells its garbage collector to run.
func idle(t transport, n int) string {
	const watch = 10 * time.Second
	var r rig
	defer r.close()
	s := r.serve(t, echo)
	resident, threads := s.status("VmRSS"), s.status("Threads")
	began := time.Now()
	// As with TCP, one address has too few ports for all.
	const perAddress = 10_000
	for left := n; left > 0; left -= perAddress {
		r.usedConnections(t.dialing(s.address), min(left, perAddress))
	}
	opening := time.Since(began) / time.Duration(n)
	time.Sleep(idleSettleTime)
	before := s.report().CPU
	time.Sleep(watch)
	return fmt.Sprintf(
		"%.1f KiB resident each, %.2f%% of a core, %.0f threads more than with none, %v to open and use each",
		(s.status("VmRSS")-resident)/float64(n),
		100*float64(s.report().CPU-before)/float64(watch),
		s.status("Threads")-threads,
		opening.Round(time.Microsecond),
	)
}

// status returns a number that the kernel keeps about the server's process.
func (s *server) status(field string) float64 {
	return procField(fmt.Sprintf("/proc/%d/status", s.pid), field)
}

// procField returns a number from a file that has lines such as "Threads: 5".
func procField(file, field string) float64 {
	text := must(os.ReadFile(file))
	return must(strconv.ParseFloat(string(regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(text)[1]), 64))
}
