//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package ffi

import (
	"os"
	"sync"

	"github.com/ebitengine/purego"
)

// LayerVariable is the environment variable that holds the path of the strict layer,
// a library that makes the lab's devices behave as adapters. Only lab builds read it.
const LayerVariable = "LAB_STRICT_LAYER"

// layer returns the strict layer's handle, or zero if none is asked for.
var layer = sync.OnceValue(func() uintptr {
	path := os.Getenv(LayerVariable)
	if path == "" {
		return 0
	}
	handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		panic(err) // or the test would pass without its rules
	}
	return handle
})

// LayerSymbol returns the address of a function that the strict layer exports, or zero.
func LayerSymbol(name string) uintptr {
	if layer() == 0 {
		return 0
	}
	address, _ := purego.Dlsym(layer(), name)
	return address
}

// Interpose returns the address to call for the C function that has the given name
// and address. That is the strict layer's strict_NAME, if it has one.
func Interpose(name string, address uintptr) uintptr {
	if replacement := LayerSymbol("strict_" + name); replacement != 0 {
		return replacement
	}
	return address
}
