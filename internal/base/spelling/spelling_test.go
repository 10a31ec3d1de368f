package spelling

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNearest(t *testing.T) {
	known := []string{"port", "switch", "bandwidth", "eth0", "eth1", "a"}
	for word, want := range map[string]string{
		"swich": "switch", "SWTICH": "switch", "bandwdth": "bandwidth", "badnwith": "bandwidth", "eht1": "eth1", "eth2": "eth0",
		"pod": "", "power": "", "b": "", "": "", strings.Repeat("a", 1<<20): "",
	} {
		got, ok := Nearest(word, known)
		assert.Equal(t, want, got)
		assert.Equal(t, want != "", ok)
	}
}
