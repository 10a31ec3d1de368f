//go:build !linux

package portmap

// Only Linux has iwpmd, and the options that the first two functions set.

func reportICMP(uintptr, bool) {}
func sharePort(uintptr)        {}

type systemHost struct{}

func (systemHost) needsIWPMD() (bool, error)    { return false, nil }
func (systemHost) watch(func()) (func(), error) { return func() {}, nil }
