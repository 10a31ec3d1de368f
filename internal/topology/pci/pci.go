// Package pci reads from sysfs how an adapter is attached to its host. It has no locks
// or goroutines.
package pci

import (
	"io/fs"
	"path"
	"strconv"
	"strings"

	"github.com/rdmaconn/rdmaconn/qos"
)

// An Attachment says how an adapter is attached. What cannot be read is left unknown.
type Attachment struct {
	// Rate is what the PCIe link carries in each direction, less its encoding. The
	// headers of PCIe's packets take a further share, which depends on the traffic.
	Rate qos.Figure[qos.Rate]
	Node qos.NUMANode
}

// Read describes the PCI function whose directory is dir, such as "net/eth0/device"
// in /sys/class.
func Read(sys fs.FS, dir string) Attachment {
	file := func(name string) string {
		text, _ := fs.ReadFile(sys, path.Join(dir, name))
		return strings.TrimSpace(string(text))
	}
	// A virtual function uses the link of its physical function, and reports none itself.
	a := Attachment{Rate: linkRate(file("physfn/current_link_speed"), file("physfn/current_link_width"))}
	if !a.Rate.Known() {
		a.Rate = linkRate(file("current_link_speed"), file("current_link_width"))
	}
	if node, err := strconv.Atoi(file("numa_node")); err == nil {
		a.Node = qos.NewNUMANode(node)
	}
	return a
}

// laneRates has the rate of one lane for each speed in GT/s.
var laneRates = map[float64]qos.Rate{
	2.5: 2500 * qos.Mbps * 8 / 10,
	5:   5 * qos.Gbps * 8 / 10,
	8:   8 * qos.Gbps * 128 / 130,
	16:  16 * qos.Gbps * 128 / 130,
	32:  32 * qos.Gbps * 128 / 130,
	64:  64 * qos.Gbps * 242 / 256, // the rest of each 256 bytes finds and corrects errors
}

const maxLanes = 32

// linkRate takes a speed such as "16.0 GT/s PCIe" or "8 GT/s", and a width such as "16".
func linkRate(speed, width string) qos.Figure[qos.Rate] {
	number, _, _ := strings.Cut(speed, " GT/s")
	transfers, _ := strconv.ParseFloat(number, 64)
	lanes, _ := strconv.Atoi(width)
	lane, known := laneRates[transfers]
	if !known || lanes < 1 || lanes > maxLanes {
		return qos.Figure[qos.Rate]{}
	}
	return qos.Figure[qos.Rate]{Value: lane * qos.Rate(lanes), Source: qos.Reported}
}
