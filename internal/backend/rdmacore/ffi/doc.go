// Package ffi loads libibverbs and librdmacm at run time, and calls them.
//
// The structures and constants (abi_verbs.go, abi_cm.go) are in every build. The
// rest is built for 64-bit Linux with cgo or the tag rdmadevice, because
// importing purego is enough to make a program dynamically linked:
//
//   - library.go loads the libraries. In lab builds, layer_lab.go puts the strict
//     layer of internal/test/adapters in front of them.
//   - call.go makes foreign calls, and bounds how many threads they hold.
//   - verbs.go and cm.go have a Go function for each C function.
//   - hotcall*.go make the data path's calls, which allocate nothing.
//
// # Structures
//
// They have the layout of 64-bit Linux. Each field's tag names the C member, each
// constant's comment names the C constant, and TestLabABI compares both with the
// real headers. A structure that only C allocates stops after the last member
// that Go reads. Addresses that Go stores are integers, which keeps the garbage
// collector out of C's memory.
//
// # Locks
//
// The package has no mutex and keeps no goroutine. A call that creates, changes
// or destroys an object first waits for one of a few process-wide slots. Calls for
// memory, for look-ups, for other objects and for the connection manager each have
// their own (call.go). No lock is taken while a slot is held.
package ffi
