// Package rdmacore is the device back end: InfiniBand, RoCE and iWARP adapters,
// driven through librdmacm and libibverbs, which it loads at run time.
//
// librdmacm does the handshakes only. Queue pairs are made on a verbs context of
// the package's own and moved through their states here, so that both ends of a
// connection choose their timers and a device can be let go of completely.
//
// The files that call the libraries are built for 64-bit Linux with cgo or the
// tag rdmadevice. Other builds report that they have no device.
package rdmacore
