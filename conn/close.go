package conn

import (
	"context"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
)

// ErrUnproven is the error of a Close that interrupted another call, and did not wait
// for a silent peer to acknowledge what was written. Delivery goes on in the background,
// for as long as the process runs: see [WaitForCloses].
var ErrUnproven = closing.ErrUnproven

// WaitForCloses returns once no connection of the process is closing, in the background
// or in a call of Close. Call it before the process exits. It fails only if ctx ends
// first. A close gives up after the failure timeout without progress, which
// [ProcessStats.AbandonedCloses] counts.
func WaitForCloses(ctx context.Context) error {
	if err := closing.Wait(ctx); err != nil {
		return fmt.Errorf("connections are still closing: %w", err)
	}
	return nil
}
