//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLabDatagramHandles(t *testing.T) {
	if !lab.InGuest(t, 1, adapters.Layer(t)) {
		return
	}
	for name, test := range map[string]func(*testing.T){
		"have the kernel's class and priority": testHandleMarking,
		"are made without a lock":              testSlowHandle,
		"need a GID table that can be read":    testUnreadableGIDTable,
		"are not for every device":             testNoDatagramQueuePairs,
		"are resolved while a reply is slow":   testSlowSIDRReply,
	} {
		t.Run(name, func(t *testing.T) {
			adapters.Use(t, adapters.Plain)
			test(t)
		})
	}
}

func listenDatagram(t *testing.T, addr netip.Addr, class qos.Class) verbs.DatagramQP {
	t.Helper()
	cfg := verbs.DatagramConfig{Options: verbs.Options{Class: class}}
	q, err := New(RoCE, nil).ListenDatagram(netip.AddrPortFrom(addr, 0), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = q.Close() })
	return q
}

// at returns the destination of a queue pair that nobody has.
func at(addr netip.Addr) verbs.Destination { return verbs.Destination{Addr: addr, QPN: 0xfffff0} }

// promptly fails unless f returns long before the layer lets a blocked call go on.
func promptly(t *testing.T, what string, f func() error) {
	t.Helper()
	start := time.Now()
	require.NoError(t, f(), what)
	require.Less(t, time.Since(start), 8*time.Second, what)
}

func testHandleMarking(t *testing.T) {
	const defaultTOS, priority = 104, 5
	guest, addr := lab.Guest(t, 1), netip.MustParseAddr("198.18.77.1")
	t.Cleanup(func() { guest.Run(t, "rdma link delete marked; ip link delete marked0") })
	guest.Run(t, `set -e
		ip -batch - <<-END
			link add marked0 up type dummy
			link add link marked0 name marked0.7 up type vlan id 7 egress-qos-map 0:%[1]d 2:%[1]d 4:%[1]d 6:%[1]d
			addr add %[2]v/24 dev marked0.7
		END
		rdma link add marked type rxe netdev marked0
		unshare --mount sh -ec 'mount -t configfs none /mnt; cd /mnt/rdma_cm
			mkdir marked; echo %[3]d >marked/ports/1/default_roce_tos; rmdir marked'`, priority, addr, defaultTOS)
	_, err := New(RoCE, nil).Devices() // so that the new one is seen
	require.NoError(t, err)

	var last ffi.AHAttr
	intercept(t, ffi.Symbol("ibv_create_ah"), func(args [3]uintptr, call func() uintptr) uintptr {
		last = *ffi.At[ffi.AHAttr](args[1])
		return call()
	})
	for class, want := range map[qos.Class]uint8{qos.DefaultClass: defaultTOS, qos.Bulk: qos.Bulk.TrafficClass()} {
		last = ffi.AHAttr{}
		require.NoError(t, listenDatagram(t, addr, class).Send(at(addr), nil, 0, false))
		assert.Equal(t, want, last.TrafficClass, class)
		assert.EqualValues(t, priority, last.SL, class)
	}
}

func testSlowHandle(t *testing.T) {
	own := lab.Guest(t, 1).Addr(lab.RXE1)
	q := listenDatagram(t, own, qos.DefaultClass)
	// After a change of the network, every send would need a new handle.
	q.(*datagramQP).stopWatch()
	require.NoError(t, q.Send(at(own), nil, 0, false))
	create := adapters.CallOf(t, "ibv_create_ah")
	release := create.Block()
	sent := make(chan error)
	go func() { sent <- q.Send(at(lab.Host.Addr(lab.RXE1)), nil, 0, false) }()
	create.AwaitWaiting(1)

	promptly(t, "a send that has its handle", func() error { return q.Send(at(own), nil, 0, false) })
	promptly(t, "Close", q.Close)
	release()
	require.ErrorIs(t, <-sent, net.ErrClosed)
	adapters.Use(t, adapters.Plain) // it fails unless the last handle has let go of the device
}

func testUnreadableGIDTable(t *testing.T) {
	q := listenDatagram(t, lab.Guest(t, 1).Addr(lab.RXE1), qos.DefaultClass)
	adapters.CallOf(t, "_ibv_query_gid_table").Fail(syscall.ENOMEM, 100)
	err := q.Send(at(lab.Host.Addr(lab.RXE1)), nil, 0, false)
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.NotErrorIs(t, err, verbs.ErrNoDevice)
}

func testNoDatagramQueuePairs(t *testing.T) {
	adapters.CallOf(t, "ibv_create_qp").Fail(syscall.EOPNOTSUPP, 1)
	addr := netip.AddrPortFrom(lab.Guest(t, 1).Addr(lab.RXE1), 0)
	_, err := New(RoCE, nil).ListenDatagram(addr, verbs.DatagramConfig{})
	// With the second alone, callers would say that the device is iWARP's.
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

func testSlowSIDRReply(t *testing.T) {
	own := lab.Guest(t, 1).Addr(lab.RXE1)
	client, server := listenDatagram(t, own, qos.DefaultClass), listenDatagram(t, own, qos.DefaultClass)
	accept := adapters.CallOf(t, "rdma_accept")
	release := accept.Block()
	resolved := make(chan error)
	go func() {
		_, _, err := client.Resolve(t.Context(), server.Addr(), nil)
		resolved <- err
	}()
	accept.AwaitWaiting(1)

	promptly(t, "a refusal, which takes three events", func() error {
		_, _, err := client.Resolve(t.Context(), netip.AddrPortFrom(own, 1), nil)
		assert.ErrorIs(t, err, verbs.ErrNoListener)
		return nil
	})
	release()
	require.NoError(t, <-resolved)
}
