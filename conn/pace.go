package conn

import (
	"cmp"
	"io"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// paceQuantum is the time that one piece of a paced transfer stands for.
	paceQuantum = 5 * time.Millisecond
	// paceSlack is how much lateness is made up for, and so the longest burst.
	paceSlack = 25 * time.Millisecond
)

// A paced transport moves no more than a given rate in each direction. Slowing
// the reader slows the peer, once the window is full.
type paced struct {
	transport
	reads, writes pacer
}

// pace caps t at rate, unless that is zero.
func pace(t transport, rate qos.Rate) transport {
	if rate <= 0 {
		return t
	}
	p := &paced{transport: t}
	p.reads.init(rate)
	p.writes.init(rate)
	return p
}

func (p *paced) Read(b []byte) (int, error) {
	if err := p.reads.enter(); err != nil {
		return 0, err
	}
	defer p.reads.leave()
	return p.reads.move(b, p.transport.Read)
}

func (p *paced) Write(b []byte) (int, error) {
	n, err := p.WriteBuffers([][]byte{b})
	return int(n), err
}

func (p *paced) WriteBuffers(bufs [][]byte) (total int64, err error) {
	if err := p.writes.enter(); err != nil {
		return 0, err
	}
	defer p.writes.leave()
	for _, b := range bufs {
		for len(b) > 0 {
			n, err := p.writes.move(b, p.transport.Write)
			if total, b = total+int64(n), b[n:]; err != nil {
				return total, err
			}
		}
	}
	return total, nil
}

func (p *paced) CopyFrom(r io.Reader) (n int64, readErr, writeErr error) { return copyPlainly(p, r) }
func (p *paced) CopyTo(w io.Writer) (n int64, readErr, writeErr error)   { return copyPlainly(w, p) }

// copyPlainly is io.Copy that says whose error ended it.
func copyPlainly(w io.Writer, r io.Reader) (n int64, readErr, writeErr error) {
	source := &errorReader{r: r}
	if n, writeErr = io.Copy(struct{ io.Writer }{w}, source); writeErr != nil {
		return n, nil, writeErr
	}
	return n, source.err, nil
}

// An errorReader keeps the error of r, and gives io.EOF in its place.
type errorReader struct {
	r   io.Reader
	err error
}

func (e *errorReader) Read(b []byte) (int, error) {
	n, err := e.r.Read(b)
	if err != nil && err != io.EOF {
		e.err, err = err, io.EOF
	}
	return n, err
}

func (p *paced) SetReadDeadline(t time.Time) error {
	return cmp.Or(p.reads.turn.SetDeadline(&p.reads, t), p.transport.SetReadDeadline(t))
}

func (p *paced) SetWriteDeadline(t time.Time) error {
	return cmp.Or(p.writes.turn.SetDeadline(&p.writes, t), p.transport.SetWriteDeadline(t))
}

func (p *paced) Close() error {
	p.reads.close()
	p.writes.close()
	return p.transport.Close()
}

func (p *paced) Abort() {
	p.reads.close()
	p.writes.close()
	p.transport.Abort()
}

// A pacer spaces out the calls in one direction.
type pacer struct {
	sync.Mutex
	changed        sync.Cond
	bytesPerSecond float64
	next           time.Time // when the bytes moved so far will have been earned
	due            progress.Deadline
	turn           progress.Turn
}

func (p *pacer) init(rate qos.Rate) {
	p.changed.L, p.bytesPerSecond, p.next = &p.Mutex, float64(rate)/8, time.Now()
}

// Wake implements progress.Waker.
func (p *pacer) Wake() { p.changed.Broadcast() }

// enter waits for other calls to leave, so that their pieces do not mix.
func (p *pacer) enter() error {
	p.Lock()
	defer p.Unlock()
	if err := p.turn.Err(); err != nil {
		return err
	}
	return p.turn.Enter(&p.changed)
}

func (p *pacer) leave() {
	p.Lock()
	defer p.Unlock()
	p.turn.Leave(&p.changed)
}

// move waits until the next piece is due, and has op move it.
func (p *pacer) move(b []byte, op func([]byte) (int, error)) (int, error) {
	p.Lock()
	for p.due.Set(p, p.next); !p.due.Expired() && p.turn.Err() == nil; {
		p.changed.Wait()
	}
	err := p.turn.Err()
	p.due.Set(p, time.Time{})
	p.Unlock()
	if err != nil {
		return 0, err
	}
	n, err := op(b[:min(len(b), 1+int(p.bytesPerSecond*paceQuantum.Seconds()))])
	if floor := time.Now().Add(-paceSlack); p.next.Before(floor) {
		p.next = floor
	}
	p.next = p.next.Add(time.Duration(float64(n) / p.bytesPerSecond * float64(time.Second)))
	return n, err
}

func (p *pacer) close() {
	p.Lock()
	defer p.Unlock()
	p.turn.Close(p)
	p.Wake()
}
