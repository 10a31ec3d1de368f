//go:build linux && (hardware || lab)

package hardware

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A victim is an agent that is started to be killed or paused. It has two streams,
// of which the dialer leaves one idle and keeps the other busy.
const victimStreams = 2

const (
	// slack is what a timer may overrun by on a busy host.
	slack = 5 * time.Second
	// floodSize is more than a stream takes while nobody reads it.
	floodSize = 2 << 20
)

func (e *end) pauseLength() time.Duration { return e.FailureTimeout * 3 / 2 }

// beVictim stops its process once its streams are open, and echoes if it is resumed.
func beVictim(ctx context.Context, e *end) error {
	lc := e.listenConfig()
	lc.FailureTimeout = e.FailureTimeout
	l, err := e.listen(ctx, lc)
	if err != nil {
		return err
	}
	var streams [victimStreams]*conn.Conn
	for i := range streams {
		streams[i], err = accept(ctx, l)
		if err != nil {
			return err
		}
	}
	for _, c := range streams {
		if _, err := c.Read(make([]byte, 1)); err != nil {
			return err
		}
	}
	if err := syscall.Kill(os.Getpid(), syscall.SIGSTOP); err != nil {
		return err
	}
	var g errgroup.Group
	for _, c := range streams {
		g.Go(func() error { return errors.Join(echo(c), c.Close()) })
	}
	return g.Wait()
}

// withVictim starts a victim and prints its address. It calls disrupt once the victim
// has stopped itself.
func (e *end) withVictim(ctx context.Context, disrupt func(*os.Process, *job) error) error {
	h, err := startLocal(ctx, "its child", e.settings)
	if err != nil {
		return err
	}
	defer h.close()
	defer h.process.Kill() //nolint:errcheck // it may have been already
	j := h.start("victim", "", checkLimit)
	address, err := j.next(ctx)
	if err != nil {
		return err
	}
	e.printf("%s", address)
	for !strings.Contains(contents("/proc", fmt.Sprint(h.process.Pid), "status"), "T (stopped)") {
		pollCtx, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		_, err := j.next(pollCtx)
		cancel()
		if err != context.DeadlineExceeded || ctx.Err() != nil {
			return err
		}
	}
	return disrupt(h.process, j)
}

func killVictim(ctx context.Context, e *end) error {
	return e.withVictim(ctx, func(p *os.Process, _ *job) error { return p.Kill() })
}

func pauseVictim(ctx context.Context, e *end) error {
	return e.withVictim(ctx, func(p *os.Process, j *job) error {
		select {
		case <-time.After(e.pauseLength()):
		case <-ctx.Done():
		}
		if err := p.Signal(syscall.SIGCONT); err != nil {
			return err
		}
		_, err := j.wait(ctx)
		return err
	})
}

// dialVictim opens the victim's streams, and has it stop.
func (e *end) dialVictim(ctx context.Context) (idle, busy *conn.Conn, err error) {
	d := e.dialer()
	d.FailureTimeout = e.FailureTimeout
	var streams [victimStreams]*conn.Conn
	for i := range streams {
		streams[i], err = e.dial(ctx, d)
		if err != nil {
			return nil, nil, err
		}
	}
	for _, c := range streams {
		if _, err := c.Write([]byte{0}); err != nil {
			return nil, nil, err
		}
	}
	return streams[0], streams[1], nil
}

func checkKilledPeer(ctx context.Context, e *end) error {
	idle, busy, err := e.dialVictim(ctx)
	if err != nil {
		return err
	}
	began, ended := time.Now(), make(chan error, victimStreams)
	go func() {
		_, err := io.Copy(io.Discard, idle)
		ended <- err
	}()
	go func() {
		var err error
		for block := make([]byte, 64<<10); err == nil; {
			_, err = busy.Write(block)
		}
		ended <- err
	}()
	limit := time.After(e.FailureTimeout + slack)
	for range victimStreams {
		select {
		case err := <-ended:
			if err == nil {
				return errors.New("a Read took the death for an orderly end")
			} else if !errors.Is(err, syscall.ECONNRESET) {
				return fmt.Errorf("want ECONNRESET: %w", err)
			}
		case <-limit:
			return fmt.Errorf("not noticed in %v, with a failure timeout of %v", e.FailureTimeout+slack, e.FailureTimeout)
		}
	}
	e.printf("Read and Write failed within %v", time.Since(began).Round(time.Millisecond))
	return nil
}

func checkPausedPeer(ctx context.Context, e *end) error {
	began := time.Now()
	idle, busy, err := e.dialVictim(ctx)
	if err != nil {
		return err
	}
	data := conntest.Bytes(dialerSeed, floodSize)
	if err := exchangeBytes(busy, data, data); err != nil {
		return fmt.Errorf("the busy stream: %w", err)
	}
	if took := time.Since(began); took < e.pauseLength() {
		return fmt.Errorf("the peer answered after %v, so it was not paused", took)
	}
	if err := exchangeBytes(idle, data[:100], data[:100]); err != nil {
		return fmt.Errorf("the idle stream: %w", err)
	}
	e.printf("an idle and a busy stream outlasted %v, with a failure timeout of %v", e.pauseLength(), e.FailureTimeout)
	return nil
}
