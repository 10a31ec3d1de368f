package samad

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestNewestLinkSpeedCounts(t *testing.T) {
	b := Encode(PortInfoRecord{Lanes: 4, LaneRate: 10 * qos.Gbps})
	rate := func() qos.Rate { return PortInfoRecord{}.decode(b).Rate() }
	assert.Equal(t, 40*qos.Gbps, rate())
	b[66] = 0x4f
	assert.Equal(t, 200*qos.Gbps, rate())
	b[60] = 0x20
	assert.Equal(t, 800*qos.Gbps, rate())
}
