// Prometheus is an echo server over RDMA that exports the library's counters,
// lists its connections at /debug/rdmaconn, and logs what it does.
//
//	prometheus -listen :7471 -metrics 127.0.0.1:9471
//
// It is a module of its own, so that rdmaconn does not depend on Prometheus.
package main

import (
	"context"
	"flag"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/conn/debugpage"
)

func main() {
	listen := flag.String("listen", ":7471", "echo on this RDMA `address`")
	metrics := flag.String("metrics", "127.0.0.1:9471", "serve metrics on this TCP `address`")
	flag.Parse()

	lc := conn.ListenConfig{Trace: conn.SlogTrace(slog.Default())}
	l, err := lc.Listen(context.Background(), "rdma", *listen)
	if err != nil {
		log.Fatal(err)
	}
	go echo(l)

	prometheus.MustRegister(collector{}, providerCollector{})
	mux := http.NewServeMux()
	mux.Handle("/", promhttp.Handler())
	mux.Handle("/debug/rdmaconn", debugpage.Handler())
	server := http.Server{Addr: *metrics, Handler: mux, ReadHeaderTimeout: time.Minute}
	log.Fatal(server.ListenAndServe())
}

func echo(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			_, _ = io.Copy(c, c) // a failure is counted
		}()
	}
}

const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue

// A collector reads the process's counters once for each scrape.
type collector struct{}

func (c collector) Describe(descs chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, descs) }

func (collector) Collect(metrics chan<- prometheus.Metric) {
	export := func(kind prometheus.ValueType, name string, value int64, help string) {
		metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("rdmaconn_"+name, help, nil, nil), kind, float64(value))
	}

	s := conn.ReadProcessStats()
	export(gauge, "open_connections", s.Open, "Streams and endpoints that have not been closed.")
	export(gauge, "degraded_connections", s.Degraded, "Connections over several paths that are not redundant.")
	export(gauge, "background_closes", s.BackgroundCloses, "Closed connections that are still delivering.")
	export(gauge, "registered_bytes", s.RegisteredBytes, "Memory that is registered.")
	export(counter, "dialed_total", s.Dialed, "Connections dialed.")
	export(counter, "accepted_total", s.Accepted, "Connections accepted.")
	export(counter, "fallbacks_total", s.Fallbacks, "Dials that software served after an adapter was tried.")
	export(counter, "failed_dials_total", s.FailedDials, "Dials that failed.")
	export(counter, "failed_accepts_total", s.FailedAccepts, "Peers that reached a listener and got no connection.")
	export(counter, "retries_total", s.Retries, "Attempts to connect that were made again.")
	export(counter, "lost_total", s.Lost, "Connections that a failure ended.")
	export(counter, "path_suspicions_total", s.Suspicions, "Times that a path of a connection became suspect.")
	export(counter, "path_false_alarms_total", s.FalseAlarms, "Suspicions of a path that soon answered after all.")
	export(counter, "abandoned_closes_total", s.AbandonedCloses, "Background closes that did not deliver their data.")
	export(counter, "sent_bytes_total", s.BytesSent, "Bytes sent.")
	export(counter, "received_bytes_total", s.BytesReceived, "Bytes received.")
	export(counter, "write_stalls_total", s.WriteStalls, "Waits for a peer to make room.")
}
