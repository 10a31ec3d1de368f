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
	if !lab.InGuest(t, 1) {
		return
	}
	software := iwarp.Software(iwarp.Config{}).(verbs.Provider)
	siw := iwarp.Adapters().(verbs.Provider)
	run := func(name string, s conformance.Setup) {
		t.Run(name, func(t *testing.T) {
			s.ListenAddr = lab.Guest(t, 1).Addr(lab.SIW)
			conformance.Run(t, func(*testing.T) conformance.Setup { return s })
		})
	}
	run("Accepting", conformance.Setup{Client: siw, Server: software})
	run("Dialing", conformance.Setup{Client: software, Server: siw})
}
