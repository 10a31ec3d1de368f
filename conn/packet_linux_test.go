package conn_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
)

func onLoopback(t *testing.T, cfg conn.PacketConfig) *packetEnd {
	t.Helper()
	return listenPacket(t, conn.ListenConfig{Backend: provider.Software, Packet: cfg}, "roce", conntest.Loopback().String()+":0")
}

func TestPacketOnLoopback(t *testing.T) {
	for mode, cfg := range map[conn.PacketMode]conn.PacketConfig{conn.DatagramMode: {}, conn.ConnectedMode: connectOrFail} {
		t.Run(mode.String(), func(t *testing.T) {
			a, b := onLoopback(t, cfg), onLoopback(t, cfg)
			require.Equal(t, a.LocalAddr().String(), a.reaches(b, 100).String())
			a.requireMode(b, mode)
			b.reaches(a, 100)

			b.drain(true)
			c, err := (&conn.Dialer{Packet: cfg}).DialPacket(t.Context(), "rdma", b.LocalAddr().String())
			require.NoError(t, err)
			dialed := &packetEnd{PacketConn: c, t: t}
			dialed.send([]byte("echo"), c.RemoteAddr())
			dialed.expect([]byte("echo"))
			require.NoError(t, c.Close())
		})
	}
}

// TestPacketReceiverKilled runs the receiver in processes of its own.
func TestPacketReceiverKilled(t *testing.T) {
	const variable, timeout = "PACKET_RECEIVER", 3 * time.Second
	if address := os.Getenv(variable); address != "" {
		e := listenPacket(t, conn.ListenConfig{Backend: provider.Software}, "roce", address)
		fmt.Println("listening")
		e.awaitSteady(time.Now().Add(packetWaitLimit))
		fmt.Println("receiving")
		_, _ = io.Copy(io.Discard, os.Stdin) // until it is killed, or its parent is
		return
	}
	to := &net.UDPAddr{IP: conntest.Loopback().AsSlice(), Port: packetPort}
	lc := conn.ListenConfig{Backend: provider.Software, FailureTimeout: timeout}
	a := listenPacket(t, lc, "roce", conntest.Loopback().String()+":0")
	sender := a.sendSteadily(to, steadyGap)
	requests := func() int64 {
		s := a.Stats()
		return s.Resolutions + s.Probes
	}
	for restarts := range 2 {
		receiver := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		receiver.Env = append(os.Environ(), variable+"="+to.String())
		_, err := receiver.StdinPipe()
		require.NoError(t, err)
		out, err := receiver.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, receiver.Start())
		kill := func() {
			_ = receiver.Process.Kill()
			_ = receiver.Wait()
		}
		t.Cleanup(kill)

		lines := bufio.NewScanner(out)
		lines.Scan()
		require.Equal(t, "listening", lines.Text())
		// The sender must ask for the receiver within the failure timeout. How soon
		// the other process answers depends on the machine.
		before := requests()
		sender.requireWithin(t, timeout, func() bool { return requests() > before })
		lines.Scan()
		require.Equal(t, "receiving", lines.Text())
		require.EqualValues(t, restarts, a.Stats().Changes)
		kill()
	}
	sender.requireWithin(t, timeout, func() bool { return sender.err() != nil })
	require.ErrorIs(t, sender.err(), conn.ErrNoListener)
	require.EqualValues(t, 1, a.Stats().Changes)
}

// roundTrips returns a function that sends a message to an echo and reads it back.
func roundTrips(tb testing.TB, client, server net.PacketConn) func() {
	tb.Cleanup(func() {
		client.Close()
		server.Close()
	})
	go func() {
		buf := make([]byte, 64)
		for {
			n, from, err := server.ReadFrom(buf)
			if err != nil {
				return
			}
			_, _ = server.WriteTo(buf[:n], from) // if this fails, the client gets no reply
		}
	}()
	buf, to := make([]byte, 64), server.LocalAddr()
	return func() {
		_, err := client.WriteTo(buf, to)
		if err == nil {
			_, _, err = client.ReadFrom(buf)
		}
		if err != nil {
			tb.Fatal(err)
		}
	}
}

func TestPacketAllocations(t *testing.T) {
	roundTrip := roundTrips(t, onLoopback(t, conn.PacketConfig{}), onLoopback(t, conn.PacketConfig{}))
	require.Zero(t, testing.AllocsPerRun(500, roundTrip))
}
