package pci

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

func read(files map[string]string) Attachment {
	sys := fstest.MapFS{}
	for name, text := range files {
		sys["device/"+name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	return Read(sys, "device")
}

func TestRateIsLessTheEncoding(t *testing.T) {
	for link, megabits := range map[[2]string]qos.Rate{
		{"2.5 GT/s PCIe", "1"}:   2_000,
		{"5 GT/s", "8"}:          32_000, // as older kernels write it
		{"8.0 GT/s PCIe", "16"}:  126_030,
		{"16.0 GT/s PCIe", "16"}: 252_061,
		{"32.0 GT/s PCIe", "16"}: 504_123,
		{"64.0 GT/s PCIe", "16"}: 968_000,
		{"Unknown", "16"}:        0,
		{"8.0 GT/s PCIe", "0"}:   0,
		{"8.0 GT/s PCIe", "63"}:  0, // a device that does not answer
		{"", ""}:                 0,
	} {
		rate := read(map[string]string{"current_link_speed": link[0], "current_link_width": link[1]}).Rate
		assert.Equal(t, megabits, rate.Value/qos.Mbps, link)
		assert.Equal(t, megabits > 0, rate.Known(), link)
	}
}

func TestVirtualFunctionUsesItsPhysicalFunctionsLink(t *testing.T) {
	a := read(map[string]string{
		"current_link_speed": "Unknown", "current_link_width": "0",
		"physfn/current_link_speed": "5.0 GT/s PCIe", "physfn/current_link_width": "4",
	})
	assert.Equal(t, 16*qos.Gbps, a.Rate.Value)
}

func TestNodeZeroIsNotUnknown(t *testing.T) {
	for text, want := range map[string]string{"0": "0", "3": "3", "-1": "unknown", "": "unknown"} {
		assert.Equal(t, want, read(map[string]string{"numa_node": text}).Node.String())
	}
}
