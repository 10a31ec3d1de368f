//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// A labFlood is one Write that covers the owner's scratch area again and again. It would take
// minutes, so whatever a test does happens in the middle of it.
type labFlood struct {
	cancel context.CancelFunc
	ended  chan error
}

func (e *labEnd) scratchBytes() []byte { return e.pool.Bytes()[labScratchAt:][:labBatchSize] }

var labLendScratch = labQuery("lend scratch", func(e *labEnd) transfer.Ticket {
	var err error
	e.scratch, err = e.pool.Lease(conn.RemoteWrite, transfer.Range{Offset: labScratchAt, Len: labBatchSize})
	require.NoError(e.t, err)
	return e.scratch.Ticket()
})

var labStartFlood = labCall("start flood", func(e *labEnd, ticket transfer.Ticket) (_ labNone) {
	copy(e.scratchBytes(), bytes.Repeat([]byte{0xff}, labBatchSize))
	blocks := slices.Repeat([]transfer.Block{{Local: labScratchAt, Len: labBatchSize}}, 1<<15)
	ctx, cancel := context.WithCancel(e.t.Context())
	f, pool := &labFlood{cancel: cancel, ended: make(chan error, 1)}, e.pool
	go func() { f.ended <- pool.Write(ctx, ticket, blocks...) }()
	e.flood = f
	return
})

var labAwaitFlood = labQuery("await flood", func(e *labEnd) (_ labNone) {
	hasLanded := func() bool { return e.scratchBytes()[labBatchSize-1] != 0 }
	require.Eventually(e.t, hasLanded, lab.Patience/4, 10*time.Millisecond)
	return
})

// A labOutcome is the flood's error, with the names of the kinds that it matches.
type labOutcome struct {
	Text  string
	Kinds []string
}

var labFloodOutcome = labCall("flood outcome", func(e *labEnd, cancel bool) labOutcome {
	if cancel {
		e.flood.cancel()
	}
	err := <-e.flood.ended
	require.Error(e.t, err)
	outcome := labOutcome{Text: err.Error()}
	for name, kind := range map[string]error{
		"Canceled":  context.Canceled,
		"Revoked":   transfer.ErrRevoked,
		"Unsettled": transfer.ErrUnsettled,
		"PeerLost":  conn.ErrPeerLost,
		"Refused":   syscall.ECONNREFUSED,
	} {
		if errors.Is(err, kind) {
			outcome.Kinds = append(outcome.Kinds, name)
		}
	}
	slices.Sort(outcome.Kinds)
	return outcome
})

// labClearScratch zeroes the scratch area, so that a late byte shows.
var labClearScratch = labQuery("clear scratch", func(e *labEnd) (_ labNone) {
	clear(e.scratchBytes())
	return
})

// labRevokeScratch also clears the area, and checks that the flood has left no notice. It returns the
// node's count of peers that were cut off.
var labRevokeScratch = labQuery("revoke scratch", func(e *labEnd) int64 {
	require.NoError(e.t, e.scratch.Revoke())
	clear(e.scratchBytes())
	_, err := e.scratch.Wait(e.t.Context())
	require.ErrorIs(e.t, err, transfer.ErrRevoked)
	return e.node.Stats().Cutoffs
})

var labScratchIsClear = labQuery("scratch is clear", func(e *labEnd) bool { return labIsZero(e.scratchBytes()) })

// startFlood returns once the flood is landing.
func (p labPair) startFlood(t *testing.T) transfer.Ticket {
	t.Helper()
	ticket := labLendScratch(t, p.owner)
	labStartFlood(t, p.initiator, ticket)
	labAwaitFlood(t, p.owner)
	return ticket
}

func (p labPair) requireOutcome(t *testing.T, cancel bool, kinds ...string) {
	t.Helper()
	outcome := labFloodOutcome(t, p.initiator, cancel)
	require.Equal(t, kinds, outcome.Kinds, outcome.Text)
}

// labHold is how long the network keeps the flood's packets, so that they arrive after its outcome.
const labHold = time.Second

// prepareDelay returns a function that sets the delay of what the initiator sends on r. It has to come
// before any traffic: adding a queue drops packets for a moment, which ends rxe's queue pairs.
func (p labPair) prepareDelay(t *testing.T, r lab.Rail) (set func(time.Duration)) {
	guest := p.initiator.machine
	guest.Delay(t, r, 0)
	return func(d time.Duration) {
		guest.Run(t, "tc qdisc change dev %s root netem limit 100000 delay %dus", r.Interface(), d.Microseconds())
	}
}

// revokeWhileFrozen stops the initiator, whose device has Writes on their way. The rounds use other
// leases.
func (p labPair) revokeWhileFrozen(t *testing.T) {
	setDelay := p.prepareDelay(t, p.rails[0])
	p.underLoad(t, func() {
		p.startFlood(t)
		setDelay(labHold)
		p.initiator.Signal("STOP")
		defer p.initiator.Signal("CONT") // or a failure would leave it unable to close
		require.EqualValues(t, 1, labRevokeScratch(t, p.owner), "peers that were cut off")
		setDelay(0)
		time.Sleep(labHold)
		require.True(t, labScratchIsClear(t, p.owner), "the frozen initiator's device has changed the pages")

		p.initiator.Signal("CONT")
		p.requireOutcome(t, false, "Revoked")
		p.awaitRound(t)
		require.True(t, labScratchIsClear(t, p.owner), "the initiator has changed the pages once it was continued")
	})
}

// cancelFlood cancels the flood, and checks that nothing lands in the time that a packet can take.
func (p labPair) cancelFlood(t *testing.T, delay time.Duration) {
	t.Helper()
	p.requireOutcome(t, true, "Canceled")
	labClearScratch(t, p.owner)
	time.Sleep(delay + 200*time.Millisecond)
	require.True(t, labScratchIsClear(t, p.owner), "bytes have landed after Write returned")
	labRevokeScratch(t, p.owner)
}

// cancelAtDistance cancels a Write whose bytes take longer to reach the owner than the test's calls do.
func (p labPair) cancelAtDistance(t *testing.T) {
	const delay = 50 * time.Millisecond
	p.initiator.machine.Delay(t, p.rails[0], delay)
	p.startFlood(t)
	p.cancelFlood(t, delay)
}

// cancelBehindSlowRail cancels a Write while one rail holds some of it back. Only the owner's end of
// that rail can stop those bytes. The rounds must not fail with it.
func (p labPair) cancelBehindSlowRail(t *testing.T, slow lab.Rail) {
	setDelay := p.prepareDelay(t, slow)
	p.underLoad(t, func() {
		p.startFlood(t)
		p.awaitCarrying(t, slow)
		setDelay(labHold)
		p.cancelFlood(t, labHold)
	})
}

// killOwner ends the owner's process in the middle of a Write, and then tries another.
func (p labPair) killOwner(t *testing.T) {
	ticket := p.startFlood(t)
	p.owner.Kill()
	p.requireOutcome(t, false, "PeerLost", "Unsettled")
	labStartFlood(t, p.initiator, ticket)
	p.requireOutcome(t, false, "Refused")
}

// revokeInMidWrite takes the pages back from an initiator that is running.
func (p labPair) revokeInMidWrite(t *testing.T) {
	p.startFlood(t)
	labRevokeScratch(t, p.owner)
	p.requireOutcome(t, false, "Revoked")
	require.True(t, labScratchIsClear(t, p.owner), "bytes have landed after Revoke returned")
}

// revokeUnderLoad does that beside the rounds, which must carry on.
func (p labPair) revokeUnderLoad(t *testing.T) {
	p.underLoad(t, func() { p.revokeInMidWrite(t) })
}
