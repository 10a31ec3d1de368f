package sa

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// errNoRecord means that the SA has no record that matches.
var errNoRecord = errors.New("there is no such record")

// get returns the one record that matches the masked fields of want.
func get[R samad.Decodable[R]](ctx context.Context, c *Client, mask samad.Mask, want R) (R, error) {
	var none R
	a, err := c.ask(ctx, newRequest(samad.Get, mask, want))
	if err != nil {
		return none, queryError(want, err)
	}
	if a.data == nil {
		return none, queryError(want, errNoRecord)
	}
	record, err := samad.Decode[R](a.data)
	return record, queryError(want, err)
}

// getTable returns the records that match the masked fields of want, and whether
// some may be missing from the end.
func getTable[R samad.Decodable[R]](
	ctx context.Context, c *Client, mask samad.Mask, want R,
) (records []R, truncated bool, err error) {
	a, err := c.ask(ctx, newRequest(samad.GetTable, mask, want))
	if err == nil {
		records, err = samad.DecodeTable[R](a.data, a.stride)
	}
	// An SA without RMPP sends what fits in one packet, and does not say that there
	// was more.
	fillsOnePacket := a.stride > 0 && len(records) == samad.DataLen/a.stride
	return records, a.truncated || fillsOnePacket, queryError(want, err)
}

// queryError adds the kind of record to err, which may be nil. An ErrUnavailable
// is returned as it is.
func queryError(r samad.Record, err error) error {
	if err == nil || errors.Is(err, ErrUnavailable) {
		return err
	}
	return fmt.Errorf("%v query: %w", r.Attribute(), err)
}
