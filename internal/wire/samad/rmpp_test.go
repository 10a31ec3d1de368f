package samad

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSegments(t *testing.T) {
	// Each segment's payload length includes the 20 bytes of the SA header.
	for size, want := range map[int][]RMPP{
		0:   {{RMPPData, Active | First | Last, 0, 1, 20}},
		200: {{RMPPData, Active | First | Last, 0, 1, 220}},
		448: {{RMPPData, Active | First, 0, 1, 508}, {RMPPData, Active, 0, 2, 0}, {RMPPData, Active | Last, 0, 3, 68}},
	} {
		m := Message{Method: GetTable.Response(), Data: bytes.Repeat([]byte{1}, size)}
		require.Equal(t, len(want), m.Segments())
		joined := []byte{}
		for i := range want {
			s, err := Parse(m.Segment(i + 1).Marshal())
			require.NoError(t, err)
			assert.Equal(t, want[i], s.RMPP)
			joined = append(joined, s.Payload()...)
		}
		assert.Equal(t, m.Data, joined)
		assert.Equal(t, GetTable, m.Ack(1, 2).Method)
	}
}
