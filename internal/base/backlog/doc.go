// Package backlog looks at the accept queue that the kernel keeps for a TCP listener.
// It has no locks or goroutines.
package backlog
