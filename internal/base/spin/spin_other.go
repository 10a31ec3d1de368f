//go:build !linux

package spin

import "runtime"

func yieldThread() { runtime.Gosched() }
