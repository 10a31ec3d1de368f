package main

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBenchEndpointModes(t *testing.T) {
	for _, network := range softwareNetworks() {
		for mode := range endpointModes {
			t.Run(network+"/"+mode, func(t *testing.T) {
				in := start(t, nil, "bench", "--json", "-n", network, "-m", mode, "--rounds", "1", "-t", "2ms").exits(exitOK)
				var report benchReport
				require.NoError(t, json.Unmarshal([]byte(in.stdout.String()), &report))
				var measured []string
				for _, c := range report.Comparisons {
					measured = append(measured, fmt.Sprint(c.Name, " ", c.Size))
					require.Len(t, c.Results, 2)
					rdma := c.Results[1]
					require.Equal(t, network+"/software", rdma.Name)
					require.InEpsilon(t, rdma.OperationsPerSecond*float64(c.Size), rdma.BytesPerSecond, 1e-9)
				}
				require.Equal(t, []string{
					mode + " round trip 64", mode + " throughput 64", mode + " throughput 65536", mode + " throughput 1048576",
				}, measured)
			})
		}
	}
}
