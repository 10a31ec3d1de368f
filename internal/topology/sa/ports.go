package sa

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// QueryFor returns the query for the paths from the port with the LID source to another port.
// It learns their GIDs from a PathRecord, which even an SA that hides the topology gives.
// If there is no path, the error is verbs.ErrUnreachable.
func (c *Client) QueryFor(ctx context.Context, source uint16, to verbs.PortAddr) (Query, error) {
	mask := samad.PathSLID | samad.PathReversible | samad.PathNumPaths
	want := samad.PathRecord{SLID: source, Reversible: true, NumPaths: 1}
	if to.GID.IsValid() {
		mask, want.DGID = mask|samad.PathDGID, to.GID
	} else {
		mask, want.DLID = mask|samad.PathDLID, to.LID
	}
	r, err := get(ctx, c, mask, want)
	if errors.Is(err, errNoRecord) {
		err = fmt.Errorf("%w: the subnet administrator has no path to %v", verbs.ErrUnreachable, to)
	}
	if err != nil {
		return Query{}, err
	}
	return Query{Source: r.SGID, Destination: r.DGID, ServiceID: ServiceID(0)}, nil
}
