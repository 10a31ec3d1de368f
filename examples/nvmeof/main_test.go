package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// A fakeController serves a log for each time that the host starts to read one.
type fakeController struct {
	logs   [][]byte
	status uint16
}

func (f fakeController) serve(ctx context.Context, req *conn.EndpointRequest) error {
	ep, err := req.Accept(ctx, conn.EndpointConfig{})
	if err != nil {
		return err
	}
	defer ep.Close()
	var page []byte
	for message := make([]byte, 64); err == nil; {
		if _, err := ep.Receive(ctx, message); err != nil {
			return err
		}
		var c command
		if _, err := binary.Decode(message, le, &c); err != nil {
			return err
		}
		offset := int(c.Words[2])
		if c.Opcode == opGetLogPage {
			if offset == 0 && len(f.logs) > 0 {
				page, f.logs = f.logs[0], f.logs[1:]
			}
			rest := page[min(offset, len(page)):]
			err = ep.Write(ctx, conn.Remote{Addr: c.Data.Addr, Key: c.Data.Key}, rest[:min(len(rest), int(c.Words[0]>>16+1)*4)])
		}
		if err == nil {
			err = ep.Send(ctx, encode(response{Result: ready, ID: c.ID, Status: f.status << 1}))
		}
	}
	return err
}

func logOf(generation uint64, names ...string) []byte {
	b := encode(logHeader{Generation: generation, Entries: uint64(len(names))})
	for _, name := range names {
		e := logEntry{Transport: 1, Kind: 2}
		copy(e.NQN[:], name)
		copy(e.Service[:], "4420    ")
		b = append(b, encode(e)...)
	}
	return b
}

func ask(t *testing.T, serve func(context.Context, *conn.EndpointRequest) error) (string, error) {
	var out strings.Builder
	err := discover(t.Context(), new(conn.Dialer), "iwarp", conntest.ServeEndpoint(t, serve), "", &out)
	return out.String(), err
}

func TestDiscover(t *testing.T) {
	var names []string
	for i := range 9 {
		names = append(names, fmt.Sprint("nqn.", i, "\x1b"))
	}
	out, err := ask(t, fakeController{logs: [][]byte{logOf(1, "nqn.old"), logOf(2, names...)}}.serve)
	require.NoError(t, err)
	require.Equal(t, 1+len(names), strings.Count(out, "\n"))
	require.Contains(t, out, `subsystem  rdma       ""       "4420"   "nqn.8\x1b"`)
	require.NotContains(t, out, "nqn.old")
}

func TestDiscoverFails(t *testing.T) {
	for says, serve := range map[string]func(context.Context, *conn.EndpointRequest) error{
		"with status 0x184":       fakeController{status: 0x184}.serve,
		"the limit is 16384":      fakeController{logs: [][]byte{encode(logHeader{Entries: 1 << 60})}}.serve,
		"NVMe transport status 6": func(_ context.Context, r *conn.EndpointRequest) error { return r.Reject([]byte{0, 0, 6, 0}) },
	} {
		_, err := ask(t, serve)
		require.ErrorContains(t, err, says)
	}
}

func FuzzLog(f *testing.F) {
	f.Add(logOf(1, "nqn.a", "nqn.b"))
	f.Add([]byte("short"))
	f.Fuzz(func(t *testing.T, page []byte) {
		if out, err := ask(t, fakeController{logs: [][]byte{page}}.serve); err == nil {
			require.NotContains(t, out, "\x1b")
		}
	})
}
