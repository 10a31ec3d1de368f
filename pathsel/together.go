package pathsel

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// confirmTogether measures the chosen paths at the same time, if they have MinBandwidth
// only by adding up their measurements, which does not show all that they share. It returns
// a NoPathError if they fall short. If they cannot be measured, it adds a note to them.
func (s *survey) confirmTogether(ctx context.Context, chosen []provider.Path, need qos.Requirements) error {
	wideEnough := func(p provider.Path) bool { return bandwidthOf(&p).Value >= need.MinBandwidth }
	unmeasured := func(p provider.Path) bool { return p.Bandwidth.Source != qos.Measured }
	if slices.ContainsFunc(chosen, wideEnough) || slices.ContainsFunc(chosen, unmeasured) {
		return nil
	}
	rate, err := s.measureTogether(ctx, chosen)
	if err != nil {
		for i := range chosen {
			chosen[i].Notes = slices.Clip(chosen[i].Notes)
			addNote(&chosen[i], "not measured together with the other paths, with which it may share a link: %v", err)
		}
		return nil
	}
	if rate >= need.MinBandwidth {
		return nil
	}
	reason := fmt.Sprintf("the %d paths that were chosen have %v when measured together, "+
		"so they share a link or a processor; no other set was measured", len(chosen), rate)
	return &NoPathError{Need: need, Verdicts: Explain(chosen, need), Reason: reason}
}

func (s *survey) measureTogether(ctx context.Context, paths []provider.Path) (qos.Rate, error) {
	var (
		clients   []*probe.Client
		alone     []qos.Rate
		roundTrip time.Duration
	)
	for i := range paths {
		p := &paths[i]
		c, err := s.openProbe(ctx, p)
		if err != nil {
			return 0, err
		}
		defer c.Close()
		clients, alone = append(clients, c), append(alone, p.Bandwidth.Value)
		roundTrip = max(roundTrip, p.Latency.Value)
	}
	return probe.BandwidthTogether(clients, alone, roundTrip)
}
