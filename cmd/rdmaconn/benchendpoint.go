package main

import (
	"cmp"
	"context"
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// endpointModes are the values of --mode that measure an Endpoint.
var endpointModes = map[string]conn.Op{"write": conn.OpWrite, "read": conn.OpRead, "send": conn.OpSend}

// endpointMeasurements pits op against tcp, unless that is nil, on endpoints that
// closeEndpoints closes.
func (b *benchCommand) endpointMeasurements(ctx context.Context, d *conn.Dialer, address string, op conn.Op, tcp net.Conn) ([]bench.Measurement, error) {
	sizes := []int{cmp.Or(b.size, 64), b.size}
	if b.size == 0 {
		sizes = []int{64, 64, 64 << 10, 1 << 20}
	}
	var all []bench.Measurement
	for i, size := range sizes {
		e, err := bench.DialEndpoint(ctx, d, b.network, address, size, i == 0 && op == conn.OpSend)
		if err != nil {
			return nil, err
		}
		b.endpoints = append(b.endpoints, e)
		what, test, baseline := "throughput", e.Pipeline, bench.Bulk
		if i == 0 {
			what, test, baseline = "round trip", e.RoundTrip, bench.RoundTrip
		}
		all = append(all, pit(op.String()+" "+what, size, tcp, baseline, bench.Contender{Name: carrier(e.Info()), Test: test(op)}))
	}
	return all, nil
}

func (b *benchCommand) closeEndpoints() {
	for _, e := range b.endpoints {
		e.Abort()
	}
}
