package transfer

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/provider"
)

// UseAdapters makes every device count as an adapter until t ends: pools are registered whole, and
// only the protocol keeps a peer within its lease. t must not be parallel.
func UseAdapters(t testing.TB) {
	original := needsRegistration
	needsRegistration = func(provider.Provider) bool { return true }
	t.Cleanup(func() { needsRegistration = original })
}

// RemoveFence makes Writes be repeated at once, until t ends. t must not be parallel.
func RemoveFence(t testing.TB) {
	resendsWithoutFence = true
	t.Cleanup(func() { resendsWithoutFence = false })
}
