//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import "github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"

// HasRoCEDatagrams reports whether the libraries, once loaded, are new enough for
// datagrams on RoCE.
func HasRoCEDatagrams() bool { return ffi.HasGIDTable() }
