package umad

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strconv"
	"strings"
)

// This file reads a port's state from sysfs. On mlx5 most of those files cost a command
// to the firmware, so it reads only what is needed. umad_get_port would read them all,
// with every entry of the table of partition keys.

// devices is the directory of RDMA devices.
var devices = os.DirFS("/sys/class/infiniband")

// PortInfo is what the subnet manager has told a local port.
type PortInfo struct {
	// LID is the first of the port's 2^LMC consecutive LIDs.
	LID uint16
	LMC uint8
	// Active means that the port is up and configured.
	Active bool
}

// Owns reports whether lid is one of the port's.
func (i PortInfo) Owns(lid uint16) bool { return lid >= i.LID && int(lid-i.LID) < 1<<i.LMC }

// Stat describes a port of a device such as "mlx5_0". It needs no library and no
// privilege, and sends nothing.
func Stat(device string, port int) (PortInfo, error) {
	r := portReader{devices: devices, device: device, port: port}
	info := PortInfo{
		LID:    uint16(r.number("lid")),
		LMC:    uint8(r.number("lid_mask_count")),
		Active: strings.HasSuffix(r.text("state"), "ACTIVE"),
	}
	return info, r.err
}

// A managerAddress says how a port reaches its subnet manager, which is also the SA.
type managerAddress struct {
	lid, serviceLevel int
	// gid stands for the SA in a global route header.
	gid [16]byte
	// partition is the index of the default partition's key.
	partition int
}

// wellKnownGUID is the second half of the GID of every subnet's SA.
var wellKnownGUID = [8]byte{0: 2, 7: 2}

func readManagerAddress(devices fs.FS, device string, port int) (managerAddress, error) {
	r := portReader{devices: devices, device: device, port: port}
	m := managerAddress{lid: r.number("sm_lid"), serviceLevel: r.number("sm_sl")}
	own, _ := netip.ParseAddr(r.text("gids/0"))
	m.gid = own.As16()
	copy(m.gid[8:], wellKnownGUID[:])
	if r.err != nil {
		return m, r.err
	}
	// The key is nearly always the first. The manager is a full member of the partition,
	// so a limited member's key, which lacks the top bit, reaches it too.
	const defaultPartition = 0x7fff
	for i := 0; r.err == nil; i++ {
		if r.number(fmt.Sprint("pkeys/", i))&defaultPartition == defaultPartition {
			m.partition = i
			return m, nil
		}
	}
	if errors.Is(r.err, fs.ErrNotExist) { // the table has ended, so its first key is tried
		return m, nil
	}
	return m, r.err
}

// A portReader reads the files of one port. After the first error it reads no more.
type portReader struct {
	devices fs.FS
	device  string
	port    int
	err     error
}

func (r *portReader) text(name string) string {
	if r.err != nil {
		return ""
	}
	var b []byte
	b, r.err = fs.ReadFile(r.devices, fmt.Sprintf("%s/ports/%d/%s", r.device, r.port, name))
	return strings.TrimSpace(string(b))
}

func (r *portReader) number(name string) int {
	text := r.text(name)
	if r.err != nil {
		return 0
	}
	var n int64
	n, r.err = strconv.ParseInt(text, 0, 0)
	return int(n)
}
