//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"encoding/binary"
	"io"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// countSystemCalls returns a function that counts the system calls of a guest
// with one processor.
func countSystemCalls(tb testing.TB) func() uint64 {
	const tracing = "/sys/kernel/tracing"
	guest := lab.Guest(tb, 1)
	guest.Run(tb, "mountpoint -q %s || mount -t tracefs none %[1]s", tracing)
	id := guest.Run(tb, "cat %s/events/raw_syscalls/sys_enter/id", tracing)
	attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{}))}
	var err error
	attr.Config, err = strconv.ParseUint(strings.TrimSpace(id), 10, 64)
	require.NoError(tb, err)
	fd, err := unix.PerfEventOpen(&attr, -1, 0, -1, unix.PERF_FLAG_FD_CLOEXEC)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = unix.Close(fd) })
	return func() uint64 {
		var count [8]byte
		_, err := unix.Read(fd, count[:])
		require.NoError(tb, err)
		return binary.NativeEndian.Uint64(count[:])
	}
}

// foreignCalls counts the calls on the data path of a device's queue pairs.
func (d *device) foreignCalls() map[string]uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	calls := map[string]uint64{}
	for r := range d.resources {
		if q, ok := r.(*queuePair); ok {
			calls["post"] += q.sendCall.Count + q.recvCall.Count
			calls["poll"] += q.cq.pollCall.Count
			calls["arm"] += q.cq.armCall.Count + q.cq.eventCall.Count
		}
	}
	return calls
}

// BenchmarkLabCalls counts the foreign calls and the system calls of both ends
// of a stream in one echo. A software device makes system calls where an adapter
// would not: to post a send and, on rxe, to ask for an event.
//
//	internal/test/lab/run -n 1 ./internal/backend/rdmacore -run '^$' -bench LabCalls -benchtime 1000x
func BenchmarkLabCalls(b *testing.B) {
	if !lab.InGuest(b, 1) {
		return
	}
	systemCalls := countSystemCalls(b)
	for _, rail := range rails {
		for _, size := range []int{64, 64 << 10} {
			b.Run(rail.Device()+"-"+strconv.Itoa(size), func(b *testing.B) {
				d := openDevice(b, rail)
				client, server := streamPair(b, rail)
				go server.CopyTo(server) //nolint:errcheck // the client would notice
				buf := make([]byte, size)
				foreign, system := d.foreignCalls(), systemCalls()
				for b.Loop() {
					_, err := client.Write(buf)
					if err == nil {
						_, err = io.ReadFull(client, buf)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
				b.ReportMetric(float64(systemCalls()-system)/float64(b.N), "syscalls/op")
				for name, count := range d.foreignCalls() {
					b.ReportMetric(float64(count-foreign[name])/float64(b.N), name+"-calls/op")
				}
			})
		}
	}
}

// BenchmarkLabOpenAndClose counts the system calls and the allocations of both ends of a
// stream that is opened and closed. Under emulation, many calls are those of Go's scheduler.
//
//	internal/test/lab/run -n 1 ./internal/backend/rdmacore -run '^$' -bench LabOpenAndClose -benchtime 100x
func BenchmarkLabOpenAndClose(b *testing.B) {
	if !lab.InGuest(b, 1) {
		return
	}
	systemCalls := countSystemCalls(b)
	for _, rail := range rails {
		b.Run(rail.Device(), func(b *testing.B) {
			p, l := listenToSelf(b, rail)
			defer l.Close()
			b.ReportAllocs()
			before := systemCalls()
			for b.Loop() {
				client, server := connectStream(b, p, l)
				require.NoError(b, client.Close())
				_, err := server.Read(make([]byte, 1))
				require.ErrorIs(b, err, io.EOF)
				require.NoError(b, server.Close())
			}
			b.ReportMetric(float64(systemCalls()-before)/float64(b.N), "syscalls/op")
		})
	}
}

// held returns what the process holds, by the unit of a benchmark's metric.
func held(tb testing.TB) map[string]int64 {
	time.Sleep(time.Second) // for background polling to begin, and unused devices to close
	runtime.GC()
	runtime.GC() // the first only moves the contents of pools aside
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/proc/self/fd")
	require.NoError(tb, err)
	return map[string]int64{
		"descriptors": int64(len(descriptors)),
		"goroutines":  int64(runtime.NumGoroutine()),
		"heap-B":      int64(memory.HeapAlloc),
		"stack-B":     int64(memory.StackInuse),
		"locked-B":    memoryUsed(),
	}
}

// BenchmarkLabIdleStreams reports what one end of an idle stream keeps, where lockable
// memory is not limited.
//
//	internal/test/lab/run -n 1 ./internal/backend/rdmacore -run '^$' -bench LabIdleStreams -benchtime 100x
func BenchmarkLabIdleStreams(b *testing.B) {
	if !lab.InGuest(b, 1) {
		return
	}
	for _, rail := range rails {
		b.Run(rail.Device(), func(b *testing.B) {
			p, l := listenToSelf(b, rail)
			defer l.Close()
			before := held(b)
			for b.Loop() {
				client, server := connectStream(b, p, l)
				b.Cleanup(client.Abort)
				b.Cleanup(server.Abort)
			}
			for unit, after := range held(b) {
				b.ReportMetric(float64(after-before[unit])/float64(2*b.N), unit+"/end")
			}
		})
	}
}
