package cm

import (
	"fmt"
	"testing"
)

// BenchmarkConnection opens and closes a connection, at both ends, beside others.
func BenchmarkConnection(b *testing.B) {
	for _, others := range []int{10, 1000, 10_000} {
		b.Run(fmt.Sprint(others), func(b *testing.B) {
			w := newTestNet(b)
			for range others {
				w.connect()
			}
			b.ReportAllocs()
			for b.Loop() {
				client, _ := w.connect()
				client.Close(w.now)
				w.run(2 * latency)
				w.sent = w.sent[:0]
			}
		})
	}
}
