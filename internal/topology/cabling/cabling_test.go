package cabling

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestAdapterLimitsAPathOnce(t *testing.T) {
	card := qos.Component{Kind: qos.Device, Name: "pci 0000:3b:00", Source: qos.Reported}
	p := provider.Path{Device: "mlx5_0", Bandwidth: reported(100 * qos.Gbps), Components: []qos.Component{card}}
	AddAdapter(&p, pci.Attachment{})
	assert.Empty(t, p.Limits)

	for range 2 {
		AddAdapter(&p, pci.Attachment{Rate: reported(63 * qos.Gbps), Node: qos.NewNUMANode(0)})
	}
	assert.Equal(t, reported(63*qos.Gbps), p.Bandwidth)
	assert.Equal(t, qos.NewNUMANode(0), p.NUMANode)
	assert.Equal(t, []provider.Limit{{Component: card, Rate: p.Bandwidth}, {Component: card, Rate: p.Bandwidth, Return: true}}, p.Limits)
}

func TestPathRecordsRateHoldsInBothDirections(t *testing.T) {
	p := provider.Path{InfiniBand: &provider.InfiniBandPath{Rate: 10 * qos.Gbps}}
	end := func(side qos.Side, name string) End {
		return End{qos.Component{Kind: qos.Port, Side: side, Name: name}, 100 * qos.Gbps}
	}
	RoundTrip{Local: end(qos.Local, "b"), Remote: end(qos.Remote, "a")}.AddTo(&p)
	require.Len(t, p.Components, 1)
	assert.Equal(t, `cable "a - b"`, p.Components[0].String())
	assert.Contains(t, p.Limits, provider.Limit{Rate: reported(10 * qos.Gbps)})
	assert.Contains(t, p.Limits, provider.Limit{Rate: reported(10 * qos.Gbps), Return: true})
}
