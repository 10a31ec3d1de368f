//go:build lab

package iwarp_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

// TestLabConformanceWithSIW runs Linux's siw against software iWARP. That covers
// what a stream never uses: Reads, refused accesses and Terminates.
func TestLabConformanceWithSIW(t *testing.T) {
	software := iwarp.Software(iwarp.Config{}).(verbs.Provider)
	siw := iwarp.Adapters().(verbs.Provider)
	run := func(name string, guest int, s conformance.Setup) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if lab.InGuest(t, guest) {
				s.ListenAddr = lab.Guest(t, guest).Addr(lab.SIW)
				conformance.Run(t, func(*testing.T) conformance.Setup { return s })
			}
		})
	}
	run("Accepting", 1, conformance.Setup{Client: siw, Server: software})
	run("Dialing", 2, conformance.Setup{Client: software, Server: siw})
}
