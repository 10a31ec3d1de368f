//go:build linux && (hardware || lab)

package hardware

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

func portOf(a net.Addr) uint16 { return a.(*net.TCPAddr).AddrPort().Port() }

func serveBench(ctx context.Context, e *end) error {
	endpoints, err := e.listenConfig().ListenEndpoint(ctx, e.Network, e.anyPort())
	if err != nil {
		return err
	}
	defer endpoints.Close()
	var plain net.ListenConfig
	plain.SetMultipathTCP(false) // Go's default, which is not the baseline meant
	tcp, err := plain.Listen(ctx, "tcp", e.anyPort())
	if err != nil {
		return err
	}
	defer tcp.Close()
	streams, err := e.listen(ctx, e.listenConfig())
	if err != nil {
		return err
	}
	server := bench.Server{
		Ports:  bench.Ports{TCP: portOf(tcp.Addr()), Endpoint: portOf(endpoints.Addr())},
		Failed: func(_ net.Addr, err error) { e.printf("the listener: %v", err) },
	}
	g, serving := errgroup.WithContext(ctx)
	g.Go(func() error { return server.Serve(serving, streams) })
	g.Go(func() error { return server.Serve(serving, tcp) })
	g.Go(func() error { return server.ServeEndpoints(serving, endpoints) })
	return unlessCancelled(ctx, g.Wait())
}

// measure compares a stream and each operation of an Endpoint with TCP.
func measure(ctx context.Context, e *end) error {
	schedule, bulkSize := bench.Schedule{Rounds: 5, Each: 200 * time.Millisecond}, 1<<20
	if e.Quick {
		schedule, bulkSize = bench.Schedule{Rounds: 1, Each: 10 * time.Millisecond}, 4<<10
	}
	c, err := e.dial(ctx, e.dialer())
	if err != nil {
		return err
	}
	defer c.Close()
	ports, err := bench.AskPorts(c)
	if err != nil {
		return err
	}
	at := func(port uint16) string {
		return netip.AddrPortFrom(c.RemoteAddr().(*net.TCPAddr).AddrPort().Addr(), port).String()
	}
	e.printf("medians of %d × %v", schedule.Rounds, schedule.Each)

	trip, bulk := bench.Measurement{Name: "round trip", Size: 64}, bench.Measurement{Name: "throughput", Size: bulkSize}
	add := func(name string, roundTrip, throughput bench.Test) {
		trip.Contenders = append(trip.Contenders, bench.Contender{Name: name, Test: roundTrip})
		bulk.Contenders = append(bulk.Contenders, bench.Contender{Name: name, Test: throughput})
	}
	plain := net.Dialer{Timeout: grace, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(e.Addr, 0))}
	if tcp, err := plain.DialContext(ctx, "tcp", at(ports.TCP)); err != nil {
		e.printf("without TCP: %v", err) // a firewall may stop it, and not RDMA
	} else {
		context.AfterFunc(ctx, func() { tcp.Close() })
		add("tcp", bench.RoundTrip(tcp, trip.Size), bench.Bulk(tcp, bulk.Size))
	}
	add("stream", bench.RoundTrip(c, trip.Size), bench.Bulk(c, bulk.Size))

	// Writes and Reads share endpoints with Sends, to lock less memory.
	var small, echoed, large *bench.Endpoint
	for _, want := range []struct {
		ep   **bench.Endpoint
		size int
	}{{&small, trip.Size}, {&echoed, trip.Size}, {&large, bulk.Size}} {
		ep, err := bench.DialEndpoint(ctx, e.dialer(), e.Network, at(ports.Endpoint), want.size, want.ep == &echoed)
		if err != nil {
			return fmt.Errorf("an endpoint for %s: %w", bench.SizeName(want.size), err)
		}
		defer ep.Abort()
		*want.ep = ep
	}
	add("write", small.RoundTrip(conn.OpWrite), large.Pipeline(conn.OpWrite))
	add("read", small.RoundTrip(conn.OpRead), large.Pipeline(conn.OpRead))
	add("send", echoed.RoundTrip(conn.OpSend), large.Pipeline(conn.OpSend))

	comparisons, err := schedule.Compare(ctx, []bench.Measurement{trip, bulk})
	if err != nil {
		return err
	}
	var tables strings.Builder
	err = bench.WriteTables(&tables, comparisons)
	e.printf("%s", strings.ReplaceAll(strings.TrimSpace(tables.String()), "\n\n", "\n"))
	return err
}
