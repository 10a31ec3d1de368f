package regions

import (
	"context"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Open returns the owner of a new domain on the named device, for queue pairs to share. The
// domain lasts until that owner is closed and its last queue pair has gone.
func Open(ctx context.Context, p verbs.Provider, device string) (*Owner, error) {
	opened, err := p.OpenDomain(ctx, device)
	if err != nil {
		return nil, err
	}
	defer opened.Close() //nolint:errcheck // the owner keeps the domain, and reports a failure to free it
	_, isSoftware := opened.Domain.(verbs.SoftwareDomain)
	return NewOwner(&Domain{verbs: opened.Domain, needsNoLocalKeys: isSoftware}).Share()
}
