package conn_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestTrace(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		var mu sync.Mutex
		record := func(log *[]string) *conn.Trace {
			note := func(format string, args ...any) {
				mu.Lock()
				defer mu.Unlock()
				*log = append(*log, fmt.Sprintf(format, args...))
			}
			return &conn.Trace{
				StageStart:    func(s conn.Step) { note("start %s", s.Stage) },
				StageDone:     func(s conn.Step, _ time.Duration, err error) { note("end %s: %t", s.Stage, err == nil) },
				Retry:         func(conn.Attempt, time.Duration) { note("retry") },
				AttemptFailed: func(conn.Attempt) { note("failed") },
				Connected:     func(info conn.Info) { note("connected %s", info.Network) },
				Bound:         func(a conn.Attempt) { note("bound %v: %t", a.Addr.Addr(), a.Err == nil) },
			}
		}
		var dialer, listener []string
		h.Dialer.Trace, h.Listen.Trace = record(&dialer), record(&listener)
		h.script(failsWith(errNobodyThere), nil)
		h.a.LoseResolutions(1)
		l := h.Listener(t)
		h.Dial(t, l)
		conntest.Accept(t, l)
		require.NoError(t, l.Close())

		mu.Lock()
		defer mu.Unlock()
		require.Equal(t, []string{
			"failed",
			"start resolve address", "end resolve address: true", "start resolve route", "end resolve route: false", "retry",
			"start resolve address", "end resolve address: true", "start resolve route", "end resolve route: true",
			"start create queue pair", "end create queue pair: true", "start register memory", "end register memory: true",
			"start connect", "end connect: true", "connected roce",
		}, dialer)
		require.Subset(t, listener, []string{"start accept", "end accept: true", "connected roce"})
		require.Equal(t, "bound 10.1.0.2: true", listener[0])
		require.Equal(t, "bound 10.1.0.2: false", listener[len(listener)-1])
	})
}
