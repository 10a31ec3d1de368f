//go:build !(lab && linux && (amd64 || arm64) && (cgo || rdmadevice))

package rdmacore

// addLabWorkarounds does nothing outside lab builds.
func (*quirks) addLabWorkarounds(bool) {}
