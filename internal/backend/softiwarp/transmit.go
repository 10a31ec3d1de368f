package softiwarp

// batchesPerTurn is how many batches are written before the rest is left to the
// background writer, so that a long message holds up neither PostSend nor tx.mu. If the
// batches are short, the turn goes on until it has written batchBytes.
const batchesPerTurn = 16

// transmit writes what it can without waiting, and starts the background writer
// for the rest. The caller holds tx.mu.
func (q *qp) transmit() {
	t := &q.tx
	if !t.writerRunning {
		more := q.writeBatches()
		if more {
			t.writerRunning = true
			go t.writer()
		}
	}
	q.completeFinished()
	q.stopOnWriteError()
}

// writeBatches frames and writes for one turn, without waiting. It reports whether
// it left something that is ready to be written. The caller holds tx.mu.
func (q *qp) writeBatches() (more bool) {
	t := &q.tx
	if t.state != sendActive || t.writeErr != nil {
		return false
	}
	b := batchPool.Get().(*batch)
	b.useCRC = q.negotiated.useCRC
	var fault *terminateError
	more = true
	enough := t.written + batchBytes
	for i := 0; more && t.unsent == nil && (i < batchesPerTurn || t.written < enough); i++ {
		if i%batchesPerTurn == 0 {
			q.layout.measured = false // the segment size and the peer's window change
		}
		more, fault = q.fillBatch(b)
		if b.size > 0 {
			n, err := q.sock.writeNow(b.gather())
			q.recordWrite(n, err)
			q.layout.window -= n
			if err != nil {
				more = false
			} else if n < b.size {
				t.unsent = b.copyTail(n)
			}
		}
		b.reset()
	}
	batchPool.Put(b)
	if fault != nil {
		q.stop(fault)
		return false
	}
	return more || t.unsent != nil
}

// recordWrite records the result of a write to the socket. The caller holds tx.mu.
func (q *qp) recordWrite(n int, err error) {
	t := &q.tx
	t.written += uint64(n)
	if err != nil && t.writeErr == nil {
		t.writeErr = err
	}
	if q.watchdog.paused {
		q.resumeWatchdog()
	}
}

// writeInBackground is the background writer. It writes until no output is left,
// and waits for the socket when that is full. It releases tx.mu while it waits,
// and between turns.
func (q *qp) writeInBackground() {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	more := true
	for more || t.unsent != nil || t.terminate != nil {
		switch {
		case t.unsent != nil:
			q.writeAllUnlocked(t.unsent.Bytes)
			t.unsent.Release()
			t.unsent = nil
		case t.terminate != nil:
			q.writeAllUnlocked(t.terminate)
			t.terminate = nil
		default:
			// Let other goroutines take the lock between turns.
			t.mu.Unlock()
			t.mu.Lock()
		}
		more = q.writeBatches()
		q.completeFinished()
	}
	t.writerRunning = false
	if t.state == sendStopped {
		q.sendFIN()
	}
	q.stopOnWriteError()
}

// writeAllUnlocked writes all of b. The caller holds tx.mu, which is released
// during each write. Each part is counted at once, so that a slow peer's progress shows.
func (q *qp) writeAllUnlocked(b []byte) {
	for len(b) > 0 {
		q.tx.mu.Unlock()
		n, err := q.sock.writeSome(b)
		q.tx.mu.Lock()
		q.recordWrite(n, err)
		if err != nil {
			return
		}
		b = b[n:]
	}
}

// stopOnWriteError ends the connection if a write has failed. A reset is left for
// the receiver to report: see sender.writeErr. The caller holds tx.mu.
func (q *qp) stopOnWriteError() {
	t := &q.tx
	if t.writeErr != nil && !t.stopped() && !isReset(t.writeErr) {
		q.stop(socketError(t.writeErr))
	}
}
