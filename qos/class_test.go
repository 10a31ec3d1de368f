package qos_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestParseClass(t *testing.T) {
	own, err := qos.NewClass(26, 5)
	require.NoError(t, err)
	assert.Equal(t, []int{26, 104, 5}, []int{int(own.DSCP()), int(own.TrafficClass()), int(own.QoSClass())})
	checkParser(t, qos.ParseClass, map[string]qos.Class{
		"default": qos.DefaultClass, "LowLatency": qos.LowLatency, "low_latency": qos.LowLatency,
		"bulk": qos.Bulk, "26 / 5": own, "8/3": qos.Background, "46": 46,
		"AF41": 34, "af31/5": own, "CS3": 24, "ef": 46, "0x2E": 46, "best-effort": qos.DefaultClass,
	}, map[string]string{
		"104": "TOS byte, write 26", "AF44": "AF11 to AF43", "CS8": "CS0 to CS7", "bluk": `did you mean "bulk"?`,
		"64": "outside 0 to 63", "1/4096": "outside 0 to 4095", "-1": "outside", "gold": "unknown class",
	})
}

func FuzzParseClass(f *testing.F) { fuzzParser(f, qos.ParseClass, "bulk", "26/5") }
