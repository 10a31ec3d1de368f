package verbs

import "sync/atomic"

// MaxLingering is the most closed queue pairs of a process that still deliver their output.
const MaxLingering = 4096

// Lingering counts the closed queue pairs that still deliver their output. A process
// that exits before they have finished may lose it. See Info.Lingers.
var Lingering LingerCount

// A LingerCount counts up to MaxLingering.
type LingerCount struct{ n atomic.Int64 }

// Add counts one more, and reports whether there was room. If so, Done must follow.
func (c *LingerCount) Add() bool {
	if c.n.Add(1) > MaxLingering {
		c.Done()
		return false
	}
	return true
}

// Done counts one less.
func (c *LingerCount) Done() { c.n.Add(-1) }

// Len returns the count.
func (c *LingerCount) Len() int { return int(c.n.Load()) }
