package main

import (
	"context"
	"net"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// endpointModes are the values of --mode that measure an Endpoint.
var endpointModes = map[string]conn.Op{"write": conn.OpWrite, "read": conn.OpRead, "send": conn.OpSend}

// endpointMeasurements returns the tests that compare op with tcp, which may be nil. It
// dials an endpoint for each, and closeEndpoints closes them.
func (b *benchCommand) endpointMeasurements(
	ctx context.Context, d *conn.Dialer, address string, op conn.Op, tcp net.Conn,
) ([]bench.Measurement, error) {
	// The first size is for the round trip, and the others for throughput.
	sizes := []int{b.size, b.size}
	if b.size == 0 {
		sizes = []int{64, 64, 64 << 10, 1 << 20}
	}
	var all []bench.Measurement
	for i, size := range sizes {
		roundTrip := i == 0
		echo := roundTrip && op == conn.OpSend
		e, err := bench.DialEndpoint(ctx, d, b.network, address, size, echo)
		if err != nil {
			return nil, err
		}
		b.endpoints = append(b.endpoints, e)
		what, test, baseline := "throughput", e.Pipeline, bench.Bulk
		if roundTrip {
			what, test, baseline = "round trip", e.RoundTrip, bench.RoundTrip
		}
		rdma := bench.Contender{Name: providerName(e.Info()), Test: test(op)}
		all = append(all, versusTCP(op.String()+" "+what, size, tcp, baseline, rdma))
	}
	return all, nil
}

func (b *benchCommand) closeEndpoints() {
	for _, e := range b.endpoints {
		e.Abort()
	}
}
