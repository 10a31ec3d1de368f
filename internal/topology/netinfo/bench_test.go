package netinfo

import (
	"net/netip"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func BenchmarkRoute(b *testing.B) {
	q := verbs.Query{Remote: netip.MustParseAddrPort("127.0.0.1:7471")}
	for b.Loop() {
		if _, err := Route(nil, q); err != nil {
			b.Fatal(err)
		}
	}
}
