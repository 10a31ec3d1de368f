//go:build lab && linux

package roce_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// Streams use only Writes. Here software and rxe each read, write and send to the
// other at once, with several Reads in flight, on a rail that loses packets.
func TestLabSoftwareEveryOperation(t *testing.T) {
	depths := verbs.Params{InitiatorDepth: 4, ResponderDepth: 4}
	if lab.Role() == "rxe" {
		device := roce.Adapters().(verbs.Provider)
		path, err := device.Route(t.Context(), verbs.Query{Remote: netip.MustParseAddrPort(os.Getenv("ADDR"))})
		require.NoError(t, err)
		cfg := conformance.Config()
		// Linux recovers a second loss only by its timer, so keep that short. All its
		// retries together must still outlast a stall of the host.
		cfg.Timers.QP.AckTimeout, cfg.Timers.QP.Retries = 250*time.Millisecond, 7
		qp, err := device.NewQP(t.Context(), path, cfg)
		require.NoError(t, err)
		_, err = qp.Connect(t.Context(), depths)
		require.NoError(t, err)
		exercise(t, conformance.Drive(t, qp), func() bool { return true })
		fmt.Println("finished")
		_, _ = os.Stdin.Read(make([]byte, 1))
		return
	}

	rail.Lose(t, 1)
	_, p := onHost(t, softib.Config{})
	l, err := p.Listen(netip.AddrPortFrom(lab.Host.Addr(rail), 0), verbs.ListenConfig{})
	require.NoError(t, err)
	defer l.Close()
	peer := lab.Guest(t, 1).Spawn(t, "rxe", lab.Env("ADDR", l.Addr()))
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	request, err := l.Next(ctx)
	require.NoError(t, err)
	qp, err := request.NewQP(conformance.Config())
	require.NoError(t, err)
	require.NoError(t, request.Accept(ctx, depths))
	exercise(t, conformance.Drive(t, qp), func() bool { return p.Counters().NotReady > 0 })
	peer.WaitFor("^finished")
	peer.CloseInput()
	peer.Wait()

	counters := p.Counters()
	t.Logf("%+v", counters)
	require.NotZero(t, counters.Retransmitted)
}

// exercise runs the operations at one end. It posts no receive until sawRNR reports
// that a Send has drawn a "receiver not ready" NAK.
func exercise(t *testing.T, e *conformance.End, sawRNR func() bool) {
	sizes := []int{1, 4096, 4097, 20_000, 600_001, 3, 70_000, 8192, 300_000}
	const maxSize, rounds = 600_001, 3
	data := conformance.Pattern(1, maxSize)
	source := e.Register(data, verbs.RemoteRead)
	target := e.Register(make([]byte, maxSize), verbs.RemoteRead|verbs.RemoteWrite)
	var sinks []*verbs.Region
	for _, size := range sizes {
		sinks = append(sinks, e.Register(make([]byte, size), verbs.LocalWrite))
	}

	type remoteBuffer struct {
		Addr uint64
		Key  uint32
	}
	exchange := func(out []byte) []byte {
		in := e.Register(make([]byte, len(out)), verbs.LocalWrite)
		segment := e.Register(out, 0).Segment(0, len(out))
		e.Post(verbs.SendWR{Op: verbs.OpSendImm, Flags: verbs.Signaled, Imm: 7, Segments: []verbs.Segment{segment}})
		require.Eventually(t, sawRNR, lab.Patience, 100*time.Millisecond)
		e.PostRecv(0, in.Segment(0, len(out)))
		require.Equal(t, verbs.Completion{Op: verbs.OpRecvImm, Len: uint32(len(out)), Imm: 7}, e.Received())
		e.Sent()
		return in.Buf
	}
	theirs := []remoteBuffer{{source.Addr, source.RemoteKey}, {target.Addr, target.RemoteKey}}
	hello, err := binary.Append(nil, binary.BigEndian, theirs)
	require.NoError(t, err)
	_, err = binary.Decode(exchange(hello), binary.BigEndian, theirs)
	require.NoError(t, err)

	for round := range rounds {
		for i, size := range sizes {
			clear(sinks[i].Buf)
			// What is read back from the target has just been written there.
			read := theirs[(round+i)%2]
			e.Post(verbs.SendWR{
				Op: verbs.OpWrite, Segments: []verbs.Segment{source.Segment(0, size)},
				RemoteAddr: theirs[1].Addr, RemoteKey: theirs[1].Key,
			}, verbs.SendWR{
				Op: verbs.OpRead, Flags: verbs.Signaled, Segments: []verbs.Segment{sinks[i].Segment(0, size)},
				RemoteAddr: read.Addr, RemoteKey: read.Key,
			})
		}
		for i, size := range sizes {
			e.Sent()
			require.True(t, bytes.Equal(data[:size], sinks[i].Buf), "round %d: the Read of %d bytes", round, size)
		}
	}
	require.True(t, bytes.Equal(data[:50_001], exchange(bytes.Clone(data[:50_001]))))
}
