package verbs_test

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestErrorsMatch(t *testing.T) {
	targets := []error{
		io.EOF, syscall.ETIMEDOUT, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EHOSTUNREACH,
		syscall.ENODEV, syscall.ENOMEM, syscall.EACCES, syscall.EMSGSIZE,
		verbs.ErrNoListener, verbs.ErrRejected, verbs.ErrNoMemory, verbs.ErrPeerLost,
	}
	for err, want := range map[error][]error{
		verbs.ErrUnreachable:      {syscall.EHOSTUNREACH},
		verbs.ErrPeerLost:         {syscall.ECONNRESET, verbs.ErrPeerLost},
		verbs.ErrDisconnected:     {syscall.ECONNRESET},
		verbs.ErrDeviceRemoved:    {syscall.ENODEV},
		verbs.ErrAccess:           {syscall.EACCES},
		verbs.ErrProtocol:         nil,
		&verbs.SizeError{}:        {syscall.EMSGSIZE},
		&verbs.MemoryLimitError{}: {syscall.ENOMEM, verbs.ErrNoMemory},

		&verbs.RejectError{Reason: verbs.RejectNoListener}:  {syscall.ECONNREFUSED, verbs.ErrNoListener},
		&verbs.RejectError{Reason: verbs.RejectApplication}: {syscall.ECONNREFUSED, verbs.ErrRejected},
		&verbs.RejectError{Reason: verbs.RejectStale}:       {syscall.ECONNREFUSED},
	} {
		wrapped := verbs.AtStage(verbs.StageConnect, verbs.Transient(fmt.Errorf("%w: detail", err)))
		var got []error
		for _, target := range targets {
			if errors.Is(wrapped, target) {
				got = append(got, target)
			}
		}
		require.Equal(t, want, got, "%v", err)
	}
}

func TestErrorsSayWhy(t *testing.T) {
	require.EqualError(t, &verbs.RejectError{Reason: 8, Data: []byte("\x1b[2J")},
		"connection refused: nothing is listening")
	require.ErrorContains(t, &verbs.MemoryLimitError{Limit: 8 << 20, Used: 8000 << 10, Need: 200<<10 + 1},
		"the limit is 8192 KiB, 8000 KiB are in use and 201 KiB more are needed")
	require.NoError(t, verbs.CheckSize("private data", 56, 56))
	require.EqualError(t, verbs.CheckSize("private data", 57, 56), "private data of 57 bytes is over the limit of 56")
}

func TestRetryable(t *testing.T) {
	for err, want := range map[error]bool{
		verbs.ErrUnreachable:                               false,
		verbs.Transient(verbs.ErrUnreachable):              true,
		&verbs.RejectError{Reason: verbs.RejectStale}:      true,
		&verbs.RejectError{Reason: verbs.RejectNoListener}: false,
	} {
		require.Equal(t, want, verbs.Retryable(verbs.AtStage(verbs.StageRoute, err)), "%v", err)
	}
}

func TestTraceLabelsTheInnermostStage(t *testing.T) {
	var events []string
	trace := verbs.Trace(func(stage verbs.Stage) func(error) {
		events = append(events, "begin "+string(stage))
		return func(err error) { events = append(events, fmt.Sprint("end ", stage, ", ", err)) }
	})
	for _, trace := range []verbs.Trace{nil, trace} {
		require.NoError(t, trace.Run(verbs.StageBind, func() error { return nil }))
		err := trace.Run(verbs.StageConnect, func() error {
			return trace.Run(verbs.StageRoute, func() error { return verbs.ErrUnreachable })
		})
		require.EqualError(t, err, "resolve route: peer unreachable")
	}
	require.Equal(t, []string{
		"begin bind", "end bind, <nil>", "begin connect", "begin resolve route",
		"end resolve route, resolve route: peer unreachable", "end connect, resolve route: peer unreachable",
	}, events)
}
