package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file finds out how much of the written data has reached the peer.
//
// A proof is asked for as soon as writing pauses, so that Close seldom has to wait
// for one. None is asked for while writing goes on. It would cost messages, and on
// iWARP later requests cannot complete until it has been answered. Pauses that keep
// ending in more writes, as those between requests do, count less and less as pauses.

var errNoProof = fmt.Errorf("%w: this iWARP peer answers nothing that is safe to send it", errors.ErrUnsupported)

// proofState tracks the proofs of delivery.
type proofState struct {
	// automatic means that a pause in writing is followed by a proof.
	automatic bool
	// byCompletion means that every completion is a proof, as it is on all wires but iWARP.
	byCompletion bool

	proven int64 // the bytes that are known to have reached the peer
	// wanted means that a proof goes into the next batch that has room.
	wanted bool
	// pending has the proofs that are in the send queue, oldest first. There is only
	// one, apart from those for the end of the stream.
	pending []queuePos
	// waitingSince is when the wait for the oldest pending proof began.
	waitingSince time.Time

	// The timer runs while there is unproven data and no pending proof. It waits for
	// quietBytes, the count of written bytes at quietSince, to stay unchanged.
	timer      checkTimer
	quietBytes int64
	quietSince time.Time
	// patience is how much longer than proofDelay a pause has to be.
	patience time.Duration
	// afterPause means that the last pause got a proof, and nothing has been written since.
	afterPause bool
}

// noteResumed adapts patience to a write that follows a pause's proof.
func (p *proofState) noteResumed(now time.Time) {
	p.afterPause = false
	if now.Sub(p.quietSince) > maxProofDelay {
		p.patience = 0
		return
	}
	delay := proofDelay + p.patience
	p.patience = min(2*delay, maxProofDelay) - proofDelay
}

// asked reports whether a proof is wanted or pending.
func (p *proofState) asked() bool { return p.wanted || len(p.pending) > 0 }

// unwatched reports whether data that is written now has to start the timer.
func (p *proofState) unwatched() bool { return !p.timer.pending && p.automatic && !p.asked() }

// canProve reports whether a proof may be asked for while the stream is in use.
func (c *Conn) canProve() bool {
	prover, ok := c.qp.(verbs.Prover)
	return !ok || prover.Proves()
}

// unproven returns how many written bytes would perhaps be lost if the process
// exited. A peer that has closed wants none of them.
func (c *Conn) unproven() int64 {
	if c.closing.peerClosed() {
		return 0
	}
	return c.out.written() - c.out.proofs.proven
}

// scheduleProof starts the timer, if it has work and is not running.
func (c *Conn) scheduleProof() {
	if c.out.proofs.unwatched() {
		c.startProofTimer()
	}
}

func (c *Conn) startProofTimer() {
	if p := &c.out.proofs; c.unproven() > 0 && c.err == nil {
		now := time.Now()
		if p.afterPause {
			p.noteResumed(now)
		}
		p.quietBytes = c.out.written()
		p.quietSince = now
		p.timer.start(proofDelay+p.patience, c, (*Conn).checkProof)
	}
}

// checkProof asks for a proof if writing has paused.
func (c *Conn) checkProof() {
	out := &c.out
	p := &out.proofs
	if c.unproven() == 0 || p.asked() {
		return
	}
	if out.written() != p.quietBytes {
		c.startProofTimer()
		return
	}
	// A blocked write has not paused if it is only waiting out the round trip.
	if out.turn.Taken() {
		if left := pauseRoundTrips*c.roundTrip.current() - time.Since(p.quietSince); left > 0 {
			p.timer.start(left, c, (*Conn).checkProof)
			return
		}
		p.quietSince = time.Now()
	}
	p.afterPause = true
	c.requestProof(p.quietSince)
}

// requestProof has a proof sent behind all that has been written. If none is pending
// yet, the wait counts as having begun at since.
func (c *Conn) requestProof(since time.Time) {
	p := &c.out.proofs
	q := &c.out.queue
	if !p.asked() {
		p.waitingSince = since
	}
	lastDataSignaled := q.signaled.bytes == c.out.written() && !q.reached(q.signaled)
	if p.byCompletion && lastDataSignaled && !c.closing.closed() && len(c.out.bounce.retired) == 0 {
		p.pending = append(p.pending, q.signaled)
		return
	}
	p.wanted = true
}

// addProof adds the proof that is wanted to the batch.
func (c *Conn) addProof() {
	q := &c.out.queue
	p := &c.out.proofs
	p.wanted = false
	// If the back end is left to deliver the end, the completion of that is enough.
	leftToBackEnd := c.closing.disconnect == disconnectWanted && c.closing.leftToBackEnd
	if !leftToBackEnd || len(q.batch) == 0 {
		q.add(verbs.OpFlush, nil, 0, remoteBuffer{})
	}
	q.signal()
	if !leftToBackEnd {
		p.pending = append(p.pending, q.posted)
	}
	if c.closing.disconnect == disconnectWanted {
		c.closing.disconnect = disconnectPosted
		c.closing.disconnectPos = q.posted
	}
}

// completeProofs records what the send queue's latest completion proves.
func (c *Conn) completeProofs() {
	q := &c.out.queue
	p := &c.out.proofs
	proven := p.proven
	for len(p.pending) > 0 && q.reached(p.pending[0]) {
		proven = p.pending[0].bytes
		p.pending = slices.Delete(p.pending, 0, 1)
	}
	if p.byCompletion {
		proven = q.done.bytes
	}
	if proven > p.proven {
		p.proven = proven
		if p.asked() {
			p.waitingSince = time.Now()
		}
		// A plain rsockets peer on iWARP may have answered with only TCP's ack.
		if p.byCompletion || c.peer.Extended() {
			c.closing.progress++
		}
	}
	if c.closing.disconnect == disconnectPosted && q.reached(c.closing.disconnectPos) {
		c.closing.disconnect = disconnectDelivered
	}
	if c.closing.deferred != 0 && c.unproven() == 0 {
		c.queueDeferred()
	}
	c.scheduleProof()
}

// Flush waits until all that has been written so far has reached the peer, or the
// peer has closed. It ignores deadlines.
func (c *Conn) Flush(ctx context.Context) error {
	stop := c.wakeWhenDone(ctx)
	defer stop()
	c.driver.Lock()
	defer c.driver.Unlock()
	p := &c.out.proofs
	goal := c.out.written()
	c.markHeldOverdue()
	c.flushControlMayUnlock()
	c.driver.Poll()
	for {
		switch {
		case p.proven >= goal || c.closing.peerClosed():
			return nil
		case c.closing.closed():
			return net.ErrClosed
		case c.err != nil:
			return c.err
		case ctx.Err() != nil:
			return ctx.Err()
		case p.asked():
			c.driver.Wait()
		case !c.canProve():
			return errNoProof
		default:
			c.requestProof(time.Now())
			c.flushControlMayUnlock()
		}
	}
}

// wakeWhenDone ends the driver's waits when ctx ends, unless stop is called first.
func (c *Conn) wakeWhenDone(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		c.driver.Lock()
		defer c.driver.Unlock()
		c.driver.Wake()
	})
}
