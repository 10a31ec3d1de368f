package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// The numbers are from each driver's query_device and its table of PCI devices.
func TestDriverOf(t *testing.T) {
	for name, test := range map[string]struct {
		vendor, part uint32
		want         driver
	}{
		"InfiniHost III":           {0x02c9, 0x6282, driverMTHCA},
		"ConnectX-2":               {0x02c9, 0x673c, driverMLX4},
		"ConnectX-3 Pro":           {0x02c9, 0x1007, driverMLX4},
		"Connect-IB":               {0x02c9, 0x1011, driverMLX5},
		"ConnectX virtual":         {0x02c9, 0x101e, driverMLX5},
		"BlueField-3, by PCI":      {0x15b3, 0xa2dc, driverMLX5},
		"E810":                     {0x8086, 0x1592, driverIRDMA},
		"Omni-Path":                {0x1175, 0x24f0, driverHFI1},
		"Omni-Path, by PCI":        {0x8086, 0x24f0, driverHFI1},
		"Omni-Path, another maker": {0x123456, 0x24f1, driverHFI1},
		"TrueScale":                {0x1175, 0x7322, driverQIB},
		"TrueScale, by PCI":        {0x1077, 0x7322, driverQIB},
		"FastLinQ":                 {0x1077, 0x8070, driverQEDR},
		"mana in Linux 6.12":       {0, 0, driverMANA},
		"a vendor that is new":     {0x1dd8, 0x1002, driverUnknown},
	} {
		assert.Equal(t, test.want, driverOf(test.vendor, test.part), name)
	}
}
