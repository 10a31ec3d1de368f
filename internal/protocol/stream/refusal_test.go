package stream

import (
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestRefusal(t *testing.T) {
	refuse := func(why error) error {
		return withRefusalReason(&verbs.RejectError{Reason: verbs.RejectApplication, Data: append(Refusal(why), 0, 0)})
	}
	require.True(t, verbs.Retryable(refuse(ErrBacklog)))
	err := refuse(&verbs.MemoryLimitError{})
	require.EqualError(t, err, "the listener is out of lockable memory (connection refused)")
	require.ErrorIs(t, err, verbs.ErrRejected)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.EqualError(t, refuse(ErrBacklog), "the listener is busy: its backlog is full (connection refused)")
	require.NotErrorIs(t, err, verbs.ErrNoMemory)
	require.False(t, verbs.Retryable(err))
	require.IsType(t, &verbs.RejectError{}, refuse(errors.New("other")))
}

func TestRefusalsVersion1(t *testing.T) {
	for wire, why := range map[string]error{
		"RDMC\x01\x00": nil,
		"RDMC\x01\x01": verbs.ErrProtocol,
		"RDMC\x01\x02": ErrBacklog,
		"RDMC\x01\x03": verbs.ErrNoMemory,
		"RDMC\x01\x04": verbs.ErrNoQueuePairs,
		"RDMC\x01\x05": ErrJoin,
		"RDMC\x01\x06": ErrDraining,
		"RDMC\x01\x07": ErrToken,
		"RDMC\x01\x08": ErrExcluded,
		"RDMC\x01\x09": verbs.ErrOnlyPlain,
	} {
		require.Equal(t, wire, string(Refusal(why)))
		require.Equal(t, why, Refused(&verbs.RejectError{Data: []byte(wire)}))
	}
}
