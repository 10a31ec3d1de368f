//go:build lab && linux

package conn_test

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

// One request of longRequest bytes takes over 4 s at slowLinkRate, which is more than
// the failure timeout and all that a request's size adds to it.
const longRequest, slowLinkRate = 4 << 20, "8mbit"

// TestLabDeviceLongRequest moves memory with one Write and then one Read, over a slow link.
func TestLabDeviceLongRequest(t *testing.T) {
	if lab.Role() == "exposer" {
		exposeToAll(t, ":"+os.Getenv("PORT"))
		return
	}
	here, there := lab.Guest(t, 2), lab.Guest(t, 1)
	if !here.Enter(t) {
		return
	}
	port := lab.Port(t)
	there.Spawn(t, "exposer", lab.Env("PORT", port)).WaitFor("listening")
	var g errgroup.Group
	for _, b := range labDevices {
		addr := netip.AddrPortFrom(there.Addr(b.rail), port).String()
		// The first endpoint opens the device, which takes a guest too long for a timed dial.
		dial := func(timeout time.Duration) *conn.Endpoint {
			d := conn.Dialer{Backend: provider.Adapter, FailureTimeout: timeout}
			ep, err := d.DialEndpoint(t.Context(), b.rail.Network(), addr, conn.EndpointConfig{})
			require.NoError(t, err)
			t.Cleanup(ep.Abort)
			return ep
		}
		dial(time.Hour)
		ep := dial(lab.GuestTimeout)
		var remote conn.Remote
		_, err := binary.Decode(ep.PrivateData(), binary.BigEndian, &remote)
		require.NoError(t, err)
		region, err := ep.Alloc(longRequest)
		require.NoError(t, err)
		for _, m := range []lab.Machine{here, there} {
			m.Run(t, "tc qdisc add dev %s root tbf rate %s burst 16k limit 8mb", b.rail.Interface(), slowLinkRate)
			t.Cleanup(func() { m.Run(t, "tc qdisc delete dev %s root", b.rail.Interface()) })
		}
		g.Go(func() error {
			for _, op := range []conn.Op{conn.OpWrite, conn.OpRead} {
				start := time.Now()
				_, err := ep.Do(t.Context(), conn.Work{Op: op, Buf: region.Bytes(), Remote: remote})
				if err == nil {
					err = ep.Flush(t.Context())
				}
				took := time.Since(start)
				t.Logf("%s: %v took %v", b.name, op, took)
				if err != nil || took < lab.GuestTimeout {
					return fmt.Errorf("%s: %v ended after %v: %w", b.name, op, took, err)
				}
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
}

// exposeToAll gives each client some memory of its own, until the process is killed.
func exposeToAll(t *testing.T, address string) {
	lc := conn.ListenConfig{Backend: provider.Adapter, FailureTimeout: time.Hour}
	l, err := lc.ListenEndpoint(t.Context(), "rdma", address)
	require.NoError(t, err)
	fmt.Println("listening")
	for {
		req, err := l.Next(t.Context())
		require.NoError(t, err)
		ep, err := req.Accept(t.Context(), conn.EndpointConfig{Prepare: func(ep *conn.Endpoint) ([]byte, error) {
			x, err := ep.Expose(make([]byte, longRequest), conn.RemoteRead|conn.RemoteWrite)
			if err != nil {
				return nil, err
			}
			return binary.Append(nil, binary.BigEndian, x.Remote())
		}})
		require.NoError(t, err)
		t.Cleanup(ep.Abort)
	}
}
