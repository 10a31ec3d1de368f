//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// In each case 1,000 bytes have been written, and only the last state shows them acknowledged.
func TestAckGoal(t *testing.T) {
	for name, states := range map[string][]socketState{
		"acknowledged at once":   {{written: 1000, acked: 1000}},
		"later writes":           {{written: 1000, acked: 400}, {written: 5000, acked: 999}, {written: 9000, acked: 1000}},
		"an ack counted twice":   {{written: 1300, acked: 700}, {written: 1000, acked: 1000}},
		"two acks counted twice": {{written: 1300, acked: 700}, {written: 1200, acked: 900}, {written: 1000, acked: 1000}},
	} {
		goal := newAckGoal()
		for i, state := range states {
			assert.Equal(t, i == len(states)-1, goal.reached(state), "%s, state %d", name, i)
		}
	}
}
