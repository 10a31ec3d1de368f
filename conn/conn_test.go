package conn_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
)

func TestStreams(t *testing.T) {
	for name, s := range map[string]conntest.Setup{
		"iwarp":         {Network: "iwarp", Address: "127.0.0.1:0"},
		"iwarp, no CRC": over(iwarp.Software(iwarp.Config{DisableCRC: true}), "127.0.0.1:0"),
		"iwarp, MPA v1": over(iwarp.Software(iwarp.Config{MPARevision: 1}), "127.0.0.1:0"),
	} {
		t.Run(name, func(t *testing.T) {
			conntest.Run(t, func(*testing.T) conntest.Setup { return s })
		})
	}
}
