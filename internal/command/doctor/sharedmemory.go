package doctor

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
)

// reasonWait is how long a listener that has refused the trial is given to say why.
const reasonWait = time.Second

// SharedMemory reports whether this process can open a stream to itself with p, which is a
// provider of shared memory.
func SharedMemory(ctx context.Context, p provider.Provider) Finding {
	const remedy = "streams on this host use iWARP or an adapter instead; for shared memory, run on Linux " +
		"with the loopback interface up, let this process use memfd_create and Unix sockets, " +
		"and give it a --shm-dir, if any, that it can write to"
	return check{name: "shared memory"}.outcome(Note, remedy, trySharedMemory(ctx, p), "streams on this host can use it")
}

func trySharedMemory(ctx context.Context, p provider.Provider) error {
	if _, err := p.Devices(); err != nil {
		return err
	}
	only := []provider.Provider{p}
	reasons := make(chan error, 1)
	lc := conn.ListenConfig{Providers: only, Trace: &conn.Trace{AttemptFailed: func(a conn.Attempt) {
		select {
		case reasons <- a.Err:
		default:
		}
	}}}
	l, err := lc.Listen(ctx, "shm", "127.0.0.1:0")
	if err != nil {
		return errors.Unwrap(err) // the address would only distract
	}
	defer l.Close()

	d := conn.Dialer{Providers: only, FailureTimeout: trialTimeout}
	c, err := d.DialStream(ctx, "shm", l.Addr().String())
	if err == nil {
		c.Abort()
		return nil
	}
	// A refusal does not tell the dialer what the listener lacks.
	if errors.Is(err, conn.ErrNoListener) || errors.Is(err, conn.ErrRejected) {
		select {
		case reason := <-reasons:
			return reason
		case <-time.After(reasonWait):
		}
	}
	return errors.Unwrap(err)
}
