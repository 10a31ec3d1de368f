package main

import (
	"io"
	"reflect"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

func TestExportsTraffic(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collector{}, providerCollector{})
	scrape := func() map[string]float64 {
		families, err := registry.Gather()
		require.NoError(t, err)
		values := make(map[string]float64)
		for _, f := range families {
			for _, m := range f.Metric {
				name := f.GetName()
				for _, label := range m.Label {
					name += " " + label.GetValue()
				}
				values[name] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
			}
		}
		return values
	}
	before := scrape()
	const labels = 2
	perProvider := reflect.TypeFor[conn.ProviderStats]().NumField() - labels
	providers := len(conn.SystemProviders()) + 1 // and plain TCP
	require.Len(t, before, reflect.TypeFor[conn.ProcessStats]().NumField()+providers*perProvider)

	l, err := conn.Listen("rdma", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	go echo(l)
	c, err := conn.Dial("iwarp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	_, err = c.Write([]byte("hello"))
	require.NoError(t, err)
	_, err = io.ReadFull(c, make([]byte, 5))
	require.NoError(t, err)

	after := scrape()
	for name, change := range map[string]float64{
		"rdmaconn_dialed_total": 1, "rdmaconn_accepted_total": 1, "rdmaconn_received_bytes_total": 10,
		"rdmaconn_provider_dialed_total software iwarp": 1, "rdmaconn_provider_received_bytes_total software iwarp": 10,
		"rdmaconn_provider_dialed_total kernel tcp": 0,
	} {
		require.Equal(t, change, after[name]-before[name], name)
	}
}
