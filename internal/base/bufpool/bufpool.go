// Package bufpool lends byte buffers whose capacities are powers of two.
// Connections borrow large buffers while they need them, so idle ones stay small.
package bufpool

import (
	"math/bits"
	"sync"
)

const minCapacity = 64

// pools is indexed by the base-2 logarithm of the capacity.
var pools [bits.UintSize]sync.Pool

// A Buffer is borrowed memory.
type Buffer struct {
	// Bytes may be shortened or lengthened, but must keep its capacity.
	Bytes []byte
}

// Get returns a buffer of n bytes. Their values are whatever its last user left.
func Get(n int) *Buffer {
	class := sizeClass(max(n, minCapacity))
	b, ok := pools[class].Get().(*Buffer)
	if !ok {
		b = &Buffer{Bytes: make([]byte, 1<<class)}
	}
	b.Bytes = b.Bytes[:n]
	return b
}

// Release returns b to its pool. The caller must not use it again.
func (b *Buffer) Release() { pools[sizeClass(cap(b.Bytes))].Put(b) }

func sizeClass(n int) int { return bits.Len(uint(n - 1)) }
