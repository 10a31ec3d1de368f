package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

func TestOmniPathMTUsSurviveThePublicForm(t *testing.T) {
	for code, size := range map[uint8]int{5: 4096, 6: 8192, 7: 10240} {
		record := &ffi.PathRec{SLID: [2]byte{0, 12}, DLID: [2]byte{0, 29}, SL: 3, MTU: code, Rate: 16, HopLimit: 1}
		path := decodePath(record)
		assert.Equal(t, size, path.MTU)
		assert.Equal(t, encodeRecord(record, 0), encodePath(path, 0))
	}
}

func TestKernelsRecordPassesThrough(t *testing.T) {
	record := &ffi.PathRec{FlowLabel: [4]byte{0, 1, 2, 3}, HopLimit: 4, MTU: 9, Rate: 31}
	data := encodeRecord(record, 0)
	assert.EqualValues(t, 0x80|9, data.MTU)
	assert.EqualValues(t, 0x80|31, data.Rate)
	assert.Equal(t, [4]byte{1, 2, 3, 4}, data.FlowAndHops)
	assert.Equal(t, [4]byte{0, 0, 7, 4}, encodeRecord(record, 7).FlowAndHops)
}
