//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"os"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// addLabWorkarounds is for a device behind the strict layer, which reports an
// adapter's identity and still is rxe or siw. It keeps the workarounds that no
// adapter's rule depends on. The layer hides the other faults of those two.
func (q *quirks) addLabWorkarounds(iwarp bool) {
	if os.Getenv(ffi.LayerVariable) == "" {
		return
	}
	q.contextBlocksRemoval = true
	if iwarp {
		q.acceptorSendsEarly = true
		q.grantsRequestedDepth = true
		q.slowRevoke = true
		q.reportsCloseAsError = true
		q.needsPaddingCQ = true
	}
}
