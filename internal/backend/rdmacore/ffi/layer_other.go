//go:build !lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

// Interpose returns address. Only lab builds put anything in front of a C function.
func Interpose(_ string, address uintptr) uintptr { return address }
