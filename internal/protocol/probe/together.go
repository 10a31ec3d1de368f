package probe

import (
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// togetherRounds is how often each direction is measured. The first round finds how
	// the paths divide what they share, and the next loads them in that proportion.
	togetherRounds = 2
	// maxTogether keeps all the rounds within a probe's byte limit.
	maxTogether = maxBytes / 2 / togetherRounds
	// togetherRoundTrips is how many round trips a round lasts beyond twice transferTime,
	// so that the start of a transfer is a small part of it.
	togetherRoundTrips = 16
)

// BandwidthTogether returns the rate that several probes have at the same time, in the
// slower direction. alone holds the rate of each by itself, and roundTrip is the longest.
func BandwidthTogether(clients []*Client, alone []qos.Rate, roundTrip time.Duration) (qos.Rate, error) {
	length := 2*transferTime + togetherRoundTrips*roundTrip
	var best [2]float64
	for direction, op := range []uint8{opUpload, opDownload} {
		rates := make([]float64, len(alone))
		for i, rate := range alone {
			rates[i] = float64(rate) / 8
		}
		for range togetherRounds {
			total, err := transferTogether(clients, op, rates, length)
			if err != nil {
				return 0, err
			}
			best[direction] = max(best[direction], total)
		}
	}
	return qos.Rate(significant(int64(8 * min(best[0], best[1])))), nil
}

// transferTogether gives each client about length of work at its rate, and replaces that
// rate with the one that it had. It returns all the bytes divided by the longest time. The
// sum of the rates would be too high, since a path speeds up when another has finished.
func transferTogether(clients []*Client, op uint8, bytesPerSecond []float64, length time.Duration) (float64, error) {
	seconds := min(length.Seconds(), maxTogether/slices.Max(bytesPerSecond))
	times := make([]time.Duration, len(clients))
	var bytes float64
	var g errgroup.Group
	for i, c := range clients {
		size := min(max(uint32(bytesPerSecond[i]*seconds), firstTransfer), maxTogether)
		bytes += float64(size)
		g.Go(func() error {
			took, roundTrip, err := c.timeTransfer(message{op: op, n: size})
			times[i] = sendingTime(took, roundTrip)
			bytesPerSecond[i] = float64(size) / times[i].Seconds()
			return err
		})
	}
	if err := g.Wait(); err != nil {
		return 0, err
	}
	return bytes / slices.Max(times).Seconds(), nil
}

// sendingTime returns the part of a transfer's time that was not its round trip. A noisy
// round trip must not inflate the rate.
func sendingTime(took, roundTrip time.Duration) time.Duration {
	return max(took-roundTrip, took*3/4, time.Microsecond)
}
