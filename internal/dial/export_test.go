package dial

import "context"

// The tests are in package dial_test, because the packages that they use import this one.
var (
	AlternateFamilies = alternateFamilies
	LookupRemote      = lookupRemote
)

// Race is Stream for any kind of connection.
func Race[T any](ctx context.Context, cfg Config, open OpenFunc[T], discard func(T)) (T, Outcome, error) {
	return run(ctx, cfg, func(ctx context.Context, d *dialer) (T, error) { return race(ctx, d, open, discard) })
}

// A Redialer is the multipath.Redialer of one connection.
type Redialer = redialer

// NewRedialer plans a dial, and returns the redialer that its connection would have.
func NewRedialer(ctx context.Context, cfg Config) (*Redialer, error) {
	d := &dialer{Config: cfg}
	if err := d.listCandidates(ctx); err != nil {
		return nil, err
	}
	return newRedialer(ctx, d), nil
}
