package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// A rig is a server and one client.
type rig struct {
	*testing.T
	cache      *cache
	server     *httptest.Server
	client     *client
	clientNode *transfer.Node
}

func listen(t *testing.T, network, address string, cfg transfer.Config) *transfer.Node {
	node, err := transfer.Listen(t.Context(), network, address, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { node.Close() })
	return node
}

func newRig(t *testing.T, serverNode, clientNode *transfer.Node, pages int) *rig {
	cache, err := newCache(serverNode, pages, time.Hour)
	require.NoError(t, err)
	server := httptest.NewServer(newHandler(cache))
	t.Cleanup(server.Close)
	client, err := newClient(clientNode, server.URL)
	require.NoError(t, err)
	return &rig{t, cache, server, client, clientNode}
}

func onLoopback(t *testing.T, pages int) *rig {
	const network, address = "iwarp", "127.0.0.1:0"
	return newRig(t, listen(t, network, address, transfer.Config{}), listen(t, network, address, transfer.Config{}), pages)
}

func (r *rig) put(key string, value []byte) error {
	return r.client.put(r.Context(), key, bytes.NewReader(value))
}

func (r *rig) requireValue(key string, want []byte) {
	var got bytes.Buffer
	require.NoError(r, r.client.get(r.Context(), key, &got))
	require.True(r, bytes.Equal(want, got.Bytes()), "the value of %s", key)
}

func (r *rig) requireMissing(key string) {
	require.ErrorIs(r, r.client.get(r.Context(), key, io.Discard), errMissing)
}

func (r *rig) freePages() int {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	return len(r.cache.free)
}

// expireLeases makes the leases' timers fire now.
func (r *rig) expireLeases() {
	r.cache.mu.Lock()
	defer r.cache.mu.Unlock()
	for _, l := range r.cache.leases {
		l.expiry.Reset(0)
	}
}

func TestCommands(t *testing.T) {
	r := onLoopback(t, 2)
	o := options{address: r.server.Listener.Addr().String(), network: "iwarp"}
	var out strings.Builder
	run := func(in string, args ...string) error { return o.ask(t.Context(), args, strings.NewReader(in), &out) }
	require.NoError(t, run("hello", "put", "a key/?"))
	require.NoError(t, run("", "get", "a key/?"))
	require.Equal(t, "hello", out.String())
	require.ErrorIs(t, run("", "get", "other"), errMissing)
	require.ErrorIs(t, run(strings.Repeat("x", 2*pageSize+1), "put", "large"), errTooLarge)
	require.ErrorContains(t, run("", "put", "empty"), "a size of at least 1")
	require.ErrorIs(t, run("", "get"), errUsage)
}

func TestLeastRecentlyUsedIsEvicted(t *testing.T) {
	r := onLoopback(t, 5)
	a, b, c := conntest.Bytes(1, pageSize+1), conntest.Bytes(2, 2*pageSize), conntest.Bytes(3, 3*pageSize-1)
	require.NoError(t, r.put("a", a))
	require.NoError(t, r.put("b", b))
	r.requireValue("a", a)
	require.NoError(t, r.put("c", c))
	r.requireMissing("b")
	r.requireValue("a", a)
	r.requireValue("c", c)
}

func TestReaderNeverGetsAnotherValue(t *testing.T) {
	for name, pages := range map[string]int{"evicted": 1, "replaced": 2} {
		t.Run(name, func(t *testing.T) {
			r := onLoopback(t, pages)
			require.NoError(t, r.put("key", []byte("old")))
			ticket, _, err := r.client.begin(t.Context(), "/gets?key=key")
			require.NoError(t, err)
			require.NoError(t, r.put("key", []byte("new")))
			require.ErrorIs(t, r.client.pool.Read(t.Context(), ticket, transfer.Block{Len: 3}), transfer.ErrRevoked)
			r.requireValue("key", []byte("new"))
			require.Equal(t, pages-1, r.freePages())
		})
	}
}

func TestLeaseOfAVanishedClientExpires(t *testing.T) {
	r := onLoopback(t, 1)
	ticket, _, err := r.client.begin(t.Context(), "/puts?key=partial&size=100")
	require.NoError(t, err)
	require.NoError(t, r.client.pool.Write(t.Context(), ticket, transfer.Block{Len: 50}))
	require.ErrorIs(t, r.put("other", []byte("value")), errFull)

	r.expireLeases()
	require.Eventually(t, func() bool { return r.freePages() == 1 }, time.Minute, time.Millisecond)
	r.requireMissing("partial")
	require.NoError(t, r.put("other", []byte("value")))
	require.ErrorIs(t, r.client.pool.Write(t.Context(), ticket, transfer.Block{Len: 100}), transfer.ErrRevoked)
	r.requireValue("other", []byte("value"))
}

// The pages go over a slow simulated link, which is cut during a put.
func TestUnsettledPut(t *testing.T) {
	for _, httpWorks := range []bool{true, false} {
		t.Run(fmt.Sprint("HTTP works: ", httpWorks), func(t *testing.T) {
			t.Parallel()
			const pages = maxValueSize / pageSize
			fabric, near, far := simfabric.Pair(simfabric.Config{}, 1)
			t.Cleanup(fabric.Close)
			link := near.Port(0).Link()
			link.SetRate(qos.Gbps / 100)
			on := func(h *simfabric.Host) *transfer.Node {
				return listen(t, "rdma", ":0", transfer.Config{Providers: h.Providers(), FailureTimeout: time.Second})
			}
			r := newRig(t, on(far), on(near), pages)

			result := make(chan error, 1)
			go func() { result <- r.put("key", make([]byte, maxValueSize)) }()
			require.Eventually(t, func() bool {
				rails := r.clientNode.Stats().Rails
				return len(rails) > 0 && rails[0].BytesWritten > 0
			}, time.Minute, time.Millisecond)
			if !httpWorks {
				r.server.Close()
			}
			link.Cut()

			err := <-result
			require.ErrorContains(t, err, transfer.ErrUnsettled.Error())
			if httpWorks {
				require.ErrorIs(t, err, errUnfinished)
				require.NotErrorIs(t, err, transfer.ErrUnsettled)
				require.Equal(t, pages, r.freePages())
			} else {
				require.ErrorIs(t, err, transfer.ErrUnsettled)
				require.Zero(t, r.freePages(), "the pages wait for the lease to expire")
			}
		})
	}
}
