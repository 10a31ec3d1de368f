package conn_test

import (
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/endpoint"
)

// An Endpoint passes its caller's memory to the engine as the engine's own types,
// which is safe only while the two declarations agree.
func TestWorkAndCompletionMatchTheEngines(t *testing.T) {
	requireSameLayout(t, reflect.TypeFor[conn.Work](), reflect.TypeFor[endpoint.Work]())
	requireSameLayout(t, reflect.TypeFor[conn.Completion](), reflect.TypeFor[endpoint.Completion]())
	for public, internal := range map[conn.Op]endpoint.Op{
		conn.OpSend:    endpoint.OpSend,
		conn.OpReceive: endpoint.OpReceive,
		conn.OpWrite:   endpoint.OpWrite,
		conn.OpRead:    endpoint.OpRead,
		conn.OpFlush:   endpoint.OpFlush,
	} {
		require.EqualValues(t, internal, public)
	}
}

func requireSameLayout(t *testing.T, public, internal reflect.Type) {
	t.Helper()
	require.Equal(t, internal.Kind(), public.Kind(), "the kind of %v", public)
	require.Equal(t, internal.Size(), public.Size(), "the size of %v", public)
	switch public.Kind() {
	case reflect.Struct:
		require.Equal(t, internal.NumField(), public.NumField(), "the fields of %v", public)
		for i := range public.NumField() {
			require.Equal(t, internal.Field(i).Name, public.Field(i).Name)
			require.Equal(t, internal.Field(i).Offset, public.Field(i).Offset)
			requireSameLayout(t, public.Field(i).Type, internal.Field(i).Type)
		}
	case reflect.Uint8: // an Op
	default:
		require.Equal(t, internal, public)
	}
}

func TestEndpointAllocatesNothing(t *testing.T) {
	ep, memory := instantEndpoint(t)
	head, tail := memory[:64], memory[64:]
	// This is more than the queues hold.
	works := slices.Repeat([]conn.Work{
		{Op: conn.OpSend, Buf: head}, {Op: conn.OpWrite, Buf: head, More: [][]byte{tail}},
		{Op: conn.OpRead, Buf: tail}, {Op: conn.OpReceive, Buf: head},
	}, 100)
	ctx, done := t.Context(), make([]conn.Completion, 50)
	all := func() {
		err := runBatch(ctx, ep, works, done)
		_, received := ep.Receive(ctx, head)
		if err != nil || received != nil || ep.Send(ctx, head, tail) != nil || ep.Read(ctx, conn.Remote{}, tail) != nil {
			t.Fatal(err, received, ep.Err())
		}
	}
	for range 20 { // until each task has had two segments
		all()
	}
	require.Zero(t, testing.AllocsPerRun(50, all))
}
