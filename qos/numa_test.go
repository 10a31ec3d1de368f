package qos_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestNUMANode(t *testing.T) {
	assert.Zero(t, qos.NewNUMANode(-1))
	for _, number := range []int{-1, 0, 7} {
		node := qos.NewNUMANode(number)
		assert.Equal(t, number, node.Number())
		assert.Equal(t, number >= 0, node.Known())
		parsed := qos.NewNUMANode(3)
		require.NoError(t, parsed.UnmarshalText([]byte(node.String())))
		assert.Equal(t, node, parsed)
	}
	for _, text := range []string{"", "-1", "one"} {
		assert.ErrorContains(t, new(qos.NUMANode).UnmarshalText([]byte(text)), "bad NUMA node")
	}
}
