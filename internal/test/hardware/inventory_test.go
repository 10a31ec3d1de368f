//go:build linux && (hardware || lab)

package hardware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/command/doctor"
)

// port returns the kernel's port that has the address.
func (e *end) port() (rdmacore.PortStatus, error) {
	var others []string
	for _, p := range rdmacore.Diagnose().Ports {
		if slices.Contains(p.Addrs, e.Addr) && cmp.Or(e.Network, p.Network) == p.Network {
			return p, nil
		}
		others = append(others, fmt.Sprintf("%s (%s) has %v", p.Name, p.Network, p.Addrs))
	}
	return rdmacore.PortStatus{}, fmt.Errorf("no %s device has the address %v, and the suite never uses a software back end; %s",
		cmp.Or(e.Network, "RDMA"), e.Addr, cmp.Or(strings.Join(others, ", "), "this host has no device"))
}

// findAdapter checks that it can listen on the address, and prints its network.
func findAdapter(ctx context.Context, e *end) error {
	p, err := e.port()
	if err != nil {
		return err
	}
	l, err := e.listenConfig().Listen(ctx, p.Network, e.anyPort())
	if err != nil {
		return err
	}
	e.printf("%s", p.Network)
	return l.Close()
}

// contents returns a small file's text, or "" if it cannot be read.
func contents(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

func listVersions(_ context.Context, e *end) error {
	line := func(name string, parts ...string) {
		known := slices.DeleteFunc(parts, func(s string) bool { return s == "" })
		e.printf("%-10s %s", name, cmp.Or(strings.Join(known, ", "), "unknown"))
	}
	var system string
	if m := regexp.MustCompile(`(?m)^PRETTY_NAME="?([^"\n]*)`).FindStringSubmatch(contents("/etc/os-release")); m != nil {
		system = m[1]
	}
	line("system", system, runtime.GOARCH, fmt.Sprint("CPUs ", runtime.NumCPU()), fmt.Sprint("uid ", os.Geteuid()))
	line("kernel", contents("/proc/sys/kernel/osrelease"))

	p, err := e.port() // which loads the libraries
	// Their files' names end in rdma-core's release.
	libraries := regexp.MustCompile(`lib(ibverbs|rdmacm|ibumad)\.so[.\d]*`).FindAllString(contents("/proc/self/maps"), -1)
	slices.Sort(libraries)
	line("rdma-core", slices.Compact(libraries)...)
	if err != nil {
		return nil //nolint:nilerr // findAdapter has reported it
	}

	dir := filepath.Join("/sys/class/infiniband", p.Name)
	line("device", fmt.Sprintf("%s port %d on %s", p.Name, p.Port, p.Interface),
		contents(dir, "hca_type"), contents(dir, "board_id"), contents(dir, "ports", fmt.Sprint(p.Port), "rate"))
	// A software device has no driver in sysfs, but describes itself.
	if driver, err := os.Readlink(filepath.Join(dir, "device/driver")); err == nil && contents(dir, "device/numa_node") != "" {
		line("driver", filepath.Base(driver), contents(dir, "device/driver/module/version"),
			"PCI "+contents(dir, "device/vendor")+":"+contents(dir, "device/device"))
	} else {
		line("driver", contents(dir, "node_desc"))
	}
	line("firmware", contents(dir, "fw_ver"))
	return nil
}

// examine prints the doctor's findings. It leaves out those about the software back
// ends, and the passed checks of other devices.
func examine(_ context.Context, e *end) (err error) {
	p, _ := e.port() // findAdapter has reported it
	findings := doctor.Look().Examine()
	e.printf("%d findings, among them:", len(findings))
	for _, f := range findings {
		ours := f.Check == "lockable memory" || strings.HasPrefix(f.Subject, p.Name+":")
		if strings.HasPrefix(f.Check, "software") || (f.Status == doctor.OK && !ours) {
			continue
		}
		e.printf("%s: %s: %s", f.Status, strings.TrimSpace(f.Check+" "+f.Subject), f.Detail)
		if f.Remedy != "" {
			e.printf("  -> %s", f.Remedy)
		}
		if f.Status == doctor.Failure {
			err = errors.New("something that is there cannot be used")
		}
	}
	return err
}
