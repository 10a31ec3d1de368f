package conn_test

import (
	"context"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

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

// echoMessages sends back each message that ep receives, until that fails.
func echoMessages(ctx context.Context, ep *conn.Endpoint) {
	buf := make([]byte, 4096)
	for {
		n, err := ep.Receive(ctx, buf)
		if err != nil || ep.Send(ctx, buf[:n]) != nil {
			return
		}
	}
}

// exchangeMessage sends buf, and receives the answer into it.
func exchangeMessage(ctx context.Context, ep *conn.Endpoint, buf []byte) error {
	err := ep.Send(ctx, buf)
	if err == nil {
		_, err = ep.Receive(ctx, buf)
	}
	return err
}

// BenchmarkEndpointRoundTrip times a message and its echo.
func BenchmarkEndpointRoundTrip(b *testing.B) {
	for name, setup := range softwareSetups() {
		for _, size := range []int{64, 4096} {
			b.Run(name+"/"+strconv.Itoa(size), func(b *testing.B) {
				clients, servers := openEndpoints(b, setup(), 1)
				go echoMessages(b.Context(), servers[0])
				buf := make([]byte, size)
				b.ReportAllocs()
				for b.Loop() {
					if err := exchangeMessage(b.Context(), clients[0], buf); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}

// BenchmarkManyEndpoints times round trips to a server with a goroutine for each endpoint, and
// to one with a set. In "idle" one client is busy and the others never send. In "sparse" one
// goroutine sends on each client in turn, and in "busy" all clients send at once.
func BenchmarkManyEndpoints(b *testing.B) {
	for name, setup := range softwareSetups() {
		for _, load := range []struct {
			name                   string
			members, used, senders int
		}{{"alone", 1, 1, 1}, {"idle", 1000, 1, 1}, {"sparse", 1000, 1000, 1}, {"busy", 1000, 1000, 1000}} {
			for _, server := range []string{"goroutines", "set"} {
				b.Run(name+"/"+load.name+"/"+server, func(b *testing.B) {
					clients, servers := openEndpoints(b, setup(), load.members)
					if server == "set" {
						go echoOnSet(b.Context(), newSet(b, servers...))
					} else {
						for _, ep := range servers {
							go echoMessages(b.Context(), ep)
						}
					}
					timeRoundTrips(b, slices.Collect(slices.Chunk(clients[:load.used], load.used/load.senders)))
				})
			}
		}
	}
}

// timeRoundTrips makes b.N round trips, with a goroutine for each group of clients.
func timeRoundTrips(b *testing.B, groups [][]*conn.Endpoint) {
	b.ReportAllocs()
	b.ResetTimer()
	var senders errgroup.Group
	for first, clients := range groups {
		senders.Go(func() (err error) {
			buf := make([]byte, 64)
			for i := first; i < b.N && err == nil; i += len(groups) {
				err = exchangeMessage(b.Context(), clients[i%len(clients)], buf)
			}
			return err
		})
	}
	require.NoError(b, senders.Wait())
	b.StopTimer()
}
