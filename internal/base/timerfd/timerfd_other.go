//go:build !linux

package timerfd

import "time"

// New returns nil, since only Linux has such timers.
func New() *Timer { return nil }

// Reset reports false.
func (t *Timer) Reset(time.Duration) bool { return false }
