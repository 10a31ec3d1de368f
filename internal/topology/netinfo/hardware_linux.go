package netinfo

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
	"github.com/rdmaconn/rdmaconn/qos"
)

// inspect asks l's driver about its hardware, through ethtool. /sys/class/net has
// the same facts, but for the network namespace of whoever mounted it.
func inspect(l *link) hardware {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return hardware{err: os.NewSyscallError("socket", err)}
	}
	defer unix.Close(fd)
	var hw hardware
	info, err := unix.IoctlGetEthtoolDrvinfo(fd, l.name)
	if err == nil {
		hw = hardwareAt("/sys/bus/pci/devices", unix.ByteSliceToString(info.Bus_info[:]))
	} else if !errors.Is(err, unix.EOPNOTSUPP) { // Linux says that of a link with no device
		hw.err = os.NewSyscallError("ethtool", err)
	}
	hw.rate = linkSpeed(fd, l.name)
	return hw
}

// hardwareAt identifies the adapter at a bus address. devices is sysfs's directory
// of PCI devices. All the functions of one PCI slot count as one adapter, and a
// virtual function shares the port of its physical function.
func hardwareAt(devices, address string) hardware {
	if address == "" || address == "N/A" || strings.Contains(address, "/") {
		return hardware{}
	}
	_, err := os.Stat(filepath.Join(devices, address))
	isPCI := err == nil || strings.Count(address, ":") == 2
	if !isPCI {
		return hardware{adapter: address}
	}
	if err != nil {
		return hardware{err: err}
	}
	hw := hardware{attachment: pci.Read(os.DirFS(devices), address)}
	target, err := os.Readlink(filepath.Join(devices, address, "physfn"))
	if err == nil {
		address = filepath.Base(target)
		hw.port = "pci " + address
		var names []os.DirEntry
		names, err = os.ReadDir(filepath.Join(devices, address, "net"))
		if len(names) == 1 {
			hw.port = names[0].Name()
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return hardware{err: err}
	}
	slot, _, _ := strings.Cut(address, ".")
	hw.adapter = "pci " + slot
	return hw
}

// ethtoolCmd is struct ethtool_cmd.
type ethtoolCmd struct {
	cmd       uint32
	_         [2]uint32
	speedLow  uint16
	_         [14]byte
	speedHigh uint16
	_         [14]byte
}

// linkSpeed returns the speed of the named interface, or zero if that is unknown.
func linkSpeed(fd int, name string) qos.Rate {
	settings := &ethtoolCmd{cmd: unix.ETHTOOL_GSET}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [24]byte
	}{data: unsafe.Pointer(settings)}
	copy(request.name[:unix.IFNAMSIZ-1], name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	runtime.KeepAlive(settings)
	mbps := uint32(settings.speedHigh)<<16 | uint32(settings.speedLow)
	if errno != 0 || mbps == math.MaxUint32 || mbps == math.MaxUint16 {
		return 0
	}
	return qos.Rate(mbps) * qos.Mbps
}
