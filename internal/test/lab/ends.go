package lab

import (
	"context"
	"testing"

	"github.com/rdmaconn/rdmaconn/provider"
)

// An End is one of the library's back ends, facing guest 1's device on Rail.
type End struct {
	Rail    Rail
	Backend provider.Backend
	// Here is the machine that it runs on: the host, or guest 2 for a device.
	Here Machine
}

// EachEnd runs test on all four, each on its machine and with a bounded context.
func EachEnd(t *testing.T, test func(ctx context.Context, t *testing.T, e End)) {
	for _, e := range []struct {
		name string
		End
	}{
		{"SoftwareIWARP", End{SIW, provider.Software, Host}},
		{"SoftwareRoCE", End{RXE1, provider.Software, Host}},
		{"rxe", End{RXE1, provider.Adapter, Machine{2}}},
		{"siw", End{SIW, provider.Adapter, Machine{2}}},
	} {
		t.Run(e.name, func(t *testing.T) {
			if e.Here == Host || InGuest(t, e.Here.n) {
				ctx, cancel := context.WithTimeout(t.Context(), Patience)
				defer cancel()
				test(ctx, t, e.End)
			}
		})
	}
}
