package main

import (
	"bytes"
	"context"
	"net/netip"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func startServer(t *testing.T, lc conn.ListenConfig, network string, host netip.Addr, slots int) string {
	l, err := lc.ListenEndpoint(t.Context(), network, netip.AddrPortFrom(host, 0).String())
	require.NoError(t, err)
	done := make(chan struct{})
	go func() {
		defer close(done)
		serve(t.Context(), l, slots)
	}()
	t.Cleanup(func() { <-done })
	return l.Addr().String()
}

// checkCache has clients come and go.
func checkCache(ctx context.Context, t *testing.T, d conn.Dialer, network, address string) {
	connect := func() *client {
		c, err := dial(ctx, &d, network, address)
		require.NoError(t, err)
		t.Cleanup(c.ep.Abort)
		return c
	}
	first, big := connect(), conntest.Bytes(1, slotLen-headerLen-len("big"))
	_, err := first.get(ctx, "big")
	require.ErrorIs(t, err, errMissing)
	require.NoError(t, first.put(ctx, "big", big))
	require.ErrorContains(t, first.put(ctx, "big!", big), "at most 4088")
	require.NoError(t, first.ep.Close())

	reader, writer := connect(), connect()
	require.Equal(t, first.Table, reader.Table, "one registration for all")
	for _, want := range [][]byte{big, []byte("smaller"), {}} {
		require.NoError(t, writer.put(ctx, "big", want))
		got, err := reader.get(ctx, "big")
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got))
	}

	// A client cannot change the table itself.
	_ = writer.ep.Write(ctx, writer.Table.At(offsetOf("big", int(writer.Slots))), []byte("scribble")) // on iWARP the next call fails
	_, err = writer.get(ctx, "big")
	require.Error(t, err)
	_, err = reader.get(ctx, "big")
	require.NoError(t, err)
}

func TestCache(t *testing.T) {
	for _, network := range []string{"iwarp", "roce"} {
		if network == "iwarp" || runtime.GOOS == "linux" {
			checkCache(t.Context(), t, conn.Dialer{}, network, startServer(t, conn.ListenConfig{}, network, conntest.Loopback(), 16))
		}
	}
}

func TestCommands(t *testing.T) {
	address := startServer(t, conn.ListenConfig{}, "iwarp", conntest.Loopback(), 1)
	var out strings.Builder
	run := func(args ...string) error { return ask(t.Context(), "iwarp", append([]string{address}, args...), &out) }
	require.NoError(t, run("put", "a", "1"))
	require.NoError(t, run("get", "a"))
	require.NoError(t, run("put", "b", "2"))
	require.NoError(t, run("get", "b"))
	require.ErrorIs(t, run("get", "a"), errMissing, "a key that has been evicted")
	require.ErrorIs(t, run("get"), errUsage)
	require.Equal(t, "1\n2\n", out.String())
}

func TestTornRecordsAreNoticed(t *testing.T) {
	before, _ := encodeRecord("key", []byte("the old value"))
	after, _ := encodeRecord("key", []byte("a newer thing"))
	for cut := 1; cut < len(after); cut++ {
		_, _, whole := decodeRecord(append(bytes.Clone(after[:cut]), before[cut:]...))
		require.False(t, whole, "cut at %d", cut)
	}
}

func FuzzDecodeRecord(f *testing.F) {
	record, _ := encodeRecord("key", []byte("value"))
	f.Add(record)
	f.Add(make([]byte, headerLen))
	f.Fuzz(func(t *testing.T, b []byte) {
		if key, value, _ := decodeRecord(b[:min(len(b), slotLen)]); key != "" {
			again, err := encodeRecord(key, value)
			require.NoError(t, err)
			require.True(t, bytes.HasPrefix(b, again))
		}
	})
}
