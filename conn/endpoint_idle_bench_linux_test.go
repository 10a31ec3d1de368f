package conn_test

import (
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// memoryInUse returns the process's bytes of each kind, once it has settled.
func memoryInUse(b *testing.B) map[string]float64 {
	time.Sleep(5 * time.Second) // for background polling to begin, and queues to shrink
	runtime.GC()                // a sync.Pool lasts for two collections
	debug.FreeOSMemory()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(b, err)
	resident := func(field string) float64 {
		kib, err := strconv.ParseFloat(string(regexp.MustCompile(field + `:\s*(\d+) kB`).FindSubmatch(status)[1]), 64)
		require.NoError(b, err)
		return kib * 1024
	}
	return map[string]float64{
		"heap":     float64(stats.HeapInuse),
		"stack":    float64(stats.StackInuse),
		"resident": resident("RssAnon"),
		"shared":   resident("RssShmem"),
	}
}

// fillQueues posts as many empty Writes as from can hold. It then sends as many messages of
// the largest size as to can hold, and receives them.
func fillQueues(b *testing.B, from, to *conn.Endpoint) {
	writes := slices.Repeat([]conn.Work{{Op: conn.OpWrite}}, from.Limits().SendDepth)
	require.NoError(b, runBatch(b.Context(), from, writes, make([]conn.Completion, len(writes))))
	buf := make([]byte, 4096)
	depth := to.Limits().ReceiveDepth
	for range depth {
		require.NoError(b, from.Send(b.Context(), buf))
	}
	for range depth {
		_, err := to.Receive(b.Context(), buf)
		require.NoError(b, err)
	}
}

// BenchmarkIdleEndpoints reports the memory of each of 2,000 idle endpoints with default
// settings, whose queues have once been full. Both ends are in this process. Give each
// case a process of its own, since a later one would reuse the stacks of an earlier one.
func BenchmarkIdleEndpoints(b *testing.B) {
	for name, setup := range softwareSetups() {
		b.Run(name+"/unwatched", func(b *testing.B) { measureIdleEndpoints(b, setup(), func([]*conn.Endpoint) {}) })
		b.Run(name+"/goroutines", func(b *testing.B) {
			measureIdleEndpoints(b, setup(), func(all []*conn.Endpoint) {
				for _, ep := range all {
					go echoMessages(b.Context(), ep)
				}
			})
		})
		b.Run(name+"/set", func(b *testing.B) {
			measureIdleEndpoints(b, setup(), func(all []*conn.Endpoint) { go echoOnSet(b.Context(), newSet(b, all...)) })
		})
	}
}

func measureIdleEndpoints(b *testing.B, s conntest.Setup, watch func([]*conn.Endpoint)) {
	for b.Loop() {
		before := memoryInUse(b)
		clients, servers := openEndpoints(b, s, 1000)
		for i := range clients {
			fillQueues(b, clients[i], servers[i])
			fillQueues(b, servers[i], clients[i])
		}
		all := slices.Concat(clients, servers)
		watch(all)
		for kind, after := range memoryInUse(b) {
			b.ReportMetric((after-before[kind])/1024/float64(len(all)), kind+"-KiB/endpoint")
		}
		for _, ep := range all {
			ep.Abort()
		}
	}
	b.ReportMetric(0, "ns/op")
}
