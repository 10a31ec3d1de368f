package main

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A providerCollector exports each provider's counters, with its name in two labels.
type providerCollector struct{}

func (c providerCollector) Describe(descs chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, descs)
}

func (providerCollector) Collect(metrics chan<- prometheus.Metric) {
	type name struct {
		network string
		backend provider.Backend
	}
	// Every series starts at zero, or Prometheus would miss its first increase.
	all := map[name]conn.ProviderStats{{"tcp", provider.Kernel}: {}}
	for _, p := range conn.SystemProviders() {
		all[name{p.Network(), p.Backend()}] = conn.ProviderStats{}
	}
	for _, s := range conn.ReadProviderStats() {
		all[name{s.Network, s.Backend}] = s
	}

	for p, s := range all {
		export := func(kind prometheus.ValueType, name string, value int64, help string) {
			desc := prometheus.NewDesc("rdmaconn_provider_"+name, help, []string{"network", "backend"}, nil)
			metrics <- prometheus.MustNewConstMetric(desc, kind, float64(value), p.network, string(p.backend))
		}
		export(gauge, "open_connections", s.Open, "Streams and endpoints that have not been closed.")
		export(counter, "dialed_total", s.Dialed, "Connections dialed.")
		export(counter, "accepted_total", s.Accepted, "Connections accepted.")
		export(counter, "failed_attempts_total", s.FailedAttempts, "Times that a dialer tried the provider and gave it up.")
		export(counter, "failed_accepts_total", s.FailedAccepts, "Peers that reached a listener and got no connection.")
		export(counter, "retries_total", s.Retries, "Attempts to connect that were made again.")
		export(counter, "fallbacks_total", s.Fallbacks, "Dials that the provider served in place of a better one.")
		export(counter, "upgraded_total", s.Upgraded, "Streams that moved to the provider.")
		export(counter, "not_upgraded_total", s.NotUpgraded, "Streams that stayed because an upgrade was not taken.")
		export(counter, "lost_total", s.Lost, "Connections that a failure ended.")
		export(counter, "sent_bytes_total", s.BytesSent, "Bytes sent.")
		export(counter, "received_bytes_total", s.BytesReceived, "Bytes received.")
		export(counter, "write_stalls_total", s.WriteStalls, "Waits for a peer to make room.")
	}
}
