package bench

import (
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// fixed returns a contender that always does so many operations with so much processor time.
func fixed(operations int64, cpu time.Duration) Contender {
	return Contender{Test: func(d time.Duration) (Sample, error) {
		return Sample{Operations: operations, Elapsed: d, CPU: cpu}, nil
	}}
}

func compareOnce(t *testing.T, contenders ...Contender) Comparison {
	comparisons, err := Schedule{Rounds: 3, Each: time.Second}.Compare(t.Context(), []Measurement{{Contenders: contenders}})
	require.NoError(t, err)
	return comparisons[0]
}

func TestProcessorTimeIsForOneOperation(t *testing.T) {
	c := compareOnce(t, fixed(100, time.Second), fixed(1000, 2*time.Second), fixed(500, 2*time.Second))
	require.Equal(t, 2*time.Millisecond, c.Results[1].CPU)
	require.InEpsilon(t, 0.2, c.Results[1].CPURatio, 1e-9)

	rebased := c.Against(2).Results[1]
	require.InEpsilon(t, 2, rebased.Speed, 1e-9)
	require.InEpsilon(t, 0.5, rebased.CPURatio, 1e-9)
	require.InEpsilon(t, 10, c.Results[1].Speed, 1e-9, "Against changed the original")
}

// Windows counts processor time in ticks, and JSON has no infinity.
func TestABaselineWithoutProcessorTimeGivesNoRatio(t *testing.T) {
	require.Zero(t, compareOnce(t, fixed(1, 0), fixed(1, time.Second)).Results[1].CPURatio)
}

// A slowConn takes 100 µs for each write.
type slowConn struct{ net.Conn }

func (c slowConn) Write(b []byte) (int, error) {
	time.Sleep(100 * time.Microsecond)
	return c.Conn.Write(b)
}

func TestPausesAreNotPartOfARoundTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, server := net.Pipe()
		defer client.Close()
		go func() { _ = new(Server).serveConn(server) }() // it ends when the client closes
		s, err := PacedRoundTrip(slowConn{client}, 64, time.Millisecond)(50 * time.Millisecond)
		require.NoError(t, err)
		require.Len(t, s.Latencies, 50)
		require.Equal(t, 100*time.Microsecond, Quantile(s.Latencies, 1))
		require.InEpsilon(t, 10_000, s.rate(), 1e-9)
	})
}
