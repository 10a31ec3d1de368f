package conn_test

import (
	"context"
	"slices"
	"testing"

	"github.com/rdmaconn/rdmaconn/conn"
)

// runBatch posts works and waits for them all.
func runBatch(ctx context.Context, ep *conn.Endpoint, works []conn.Work, done []conn.Completion) error {
	err := ep.Post(works...)
	for left := len(works); left > 0 && err == nil; {
		var n int
		n, err = ep.Poll(done)
		if n == 0 && err == nil {
			n, err = ep.Wait(ctx, done)
		}
		left -= n
	}
	return err
}

// BenchmarkEndpointOwnCost times a 64-byte Write on a device that takes no time.
func BenchmarkEndpointOwnCost(b *testing.B) {
	ep, memory := instantEndpoint(b)
	ctx := b.Context()
	b.Run("blocking", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			if err := ep.Write(ctx, conn.Remote{}, memory[:64]); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("batched", func(b *testing.B) {
		b.ReportAllocs()
		works, done := slices.Repeat([]conn.Work{{Op: conn.OpWrite, Buf: memory[:64]}}, 64), make([]conn.Completion, 64)
		for i := 0; i < b.N; i += len(works) {
			if err := runBatch(ctx, ep, works, done); err != nil {
				b.Fatal(err)
			}
		}
	})
}
