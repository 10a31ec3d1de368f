package simfabric_test

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// These tests send what no ordinary host would. They need a host's stack, which
// only export_test.go exposes, so they cannot be in internal/test/simulated.

// repeatableProviders returns providers for h that have the same GUID and first queue
// pair number after each restart.
func repeatableProviders(t *testing.T, h *simfabric.Host) []provider.Provider {
	var mu sync.Mutex
	fixed := []uint64{1 << 60, 0x11, 0x11} // A listener draws an ID in between.
	p := softib.New(h.Network(), softib.Config{Rand: func() (n uint64) {
		mu.Lock()
		defer mu.Unlock()
		if len(fixed) == 0 {
			return rand.Uint64()
		}
		n, fixed = fixed[0], fixed[1:]
		return n
	}})
	t.Cleanup(func() { _ = p.Close() })
	return []provider.Provider{p}
}

func TestAStaleConnectionIsEndedAndTheDialRetried(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		t.Run(side+" restarts", func(t *testing.T) {
			simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
				r := simtest.Pair(t, cfg, 1)
				s := r.Setup()
				host, providers := r.A, &s.Dialer.Providers
				if side == "listener" {
					host, providers, s.Address = r.B, &s.Listen.Providers, simtest.Addr(r.B, 0, 7471).String()
				}
				*providers = repeatableProviders(t, host)
				client, server := s.Pair(t)
				survivor := map[string]*conn.Conn{"dialer": server, "listener": client}[side]
				synctest.Wait()

				host.Restart()
				*providers = repeatableProviders(t, host)
				var requests []*mad.REQ
				r.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
					_, m, _ := mad.Decode(p.Payload)
					if p.Type == simfabric.REQ {
						requests = append(requests, m.(*mad.REQ))
					}
					return pass
				})
				failures, start := simtest.RecordRetries(&s.Dialer), time.Now()
				simtest.Transfer(t, s, 100)

				require.Len(t, *failures, 1)
				reject, ok := errors.AsType[*conn.RejectError]((*failures)[0])
				require.True(t, ok, (*failures)[0])
				require.Equal(t, verbs.RejectStale, reject.Reason)
				require.Len(t, requests, 2)
				require.NotEqual(t, requests[0].QPN, requests[1].QPN)
				require.NotEqual(t, requests[0].LocalID, requests[1].LocalID)
				require.NotEqual(t, requests[0].PSN, requests[1].PSN)

				_, err := survivor.Read(make([]byte, 1))
				require.ErrorIs(t, err, conn.ErrPeerLost)
				require.ErrorContains(t, err, "restarted")
				require.Less(t, time.Since(start), 20*time.Millisecond)
			})
		})
	}
}

// A rawHost is a third host, which sends arbitrary bytes to host B.
type rawHost struct {
	softib.Port
	addr  netip.Addr
	route softib.Route
	t     *testing.T
}

func newRawHost(t *testing.T, r simtest.Rig) *rawHost {
	h := r.Host("stranger")
	addr := h.AddDevice().AddPort(r.Switch("rail1")).Addr()
	port, err := h.Network().Open(addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = port.Close() })
	route, err := port.Resolve(t.Context(), provider.Path{Local: addr, Remote: simtest.Addr(r.B, 0, 0)}, 0)
	require.NoError(t, err)
	return &rawHost{port, addr, route, t}
}

func (s *rawHost) send(packets ...[]byte) {
	require.NoError(s.t, s.Send(s.route, packets))
	_, err := s.Receive(false) // The answers are discarded.
	require.NoError(s.t, err)
}

func managementPacket(b []byte) []byte {
	p := ib.Packet{Opcode: ib.UDSend, PKey: ib.DefaultPKey, DestQP: mad.QPN, SourceQP: mad.QPN, QKey: mad.QKey, Payload: b}
	return p.Append(nil)
}

// realRequest returns the REQ of a dial to l, as if s had sent it.
func (s *rawHost) realRequest(r simtest.Rig, setup conntest.Setup, l net.Listener) (req *mad.REQ) {
	r.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
		_, m, _ := mad.Decode(p.Payload)
		if p.Type == simfabric.REQ {
			req = m.(*mad.REQ)
		}
		return pass
	})
	defer r.Filter(nil)
	setup.Dial(s.t, l)
	req.Primary.LocalGID = s.addr
	if s.Info().GID.IsValid() {
		req.Primary.LocalGID, req.Primary.LocalLID = s.Info().GID, s.route.LocalLID
	}
	mad.IPHeader{Source: netip.AddrPortFrom(s.addr, 1), Destination: r.B.Port(0).Addr()}.Put(req.Data[:])
	return req
}

func heapSize() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// The requests are good ones, whose sender never finishes the handshake.
func TestAFloodOfRequestsHoldsBoundedMemory(t *testing.T) {
	const backlog, wave, burst = 64, 4500, 50 // A wave fills the time-wait, since no burst overflows.
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		s := r.SetupWithTimeout(time.Second)
		s.Listen.Backlog = backlog
		l, flooder := s.Listener(t), newRawHost(t, r)
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		req := flooder.realRequest(r, s, l)
		conntest.Accept(t, l)

		before, most := heapSize(), 0
		flood := func() int64 {
			for range wave / burst {
				for range burst {
					req.LocalID, req.QPN = req.LocalID+1, (req.QPN+1)&ib.Mask24
					flooder.send(managementPacket(mad.Encode(1, req)))
				}
				time.Sleep(5 * time.Millisecond)
				most = max(most, r.B.Port(0).Device().QueuePairs())
			}
			return heapSize() - before
		}
		first, second := flood(), flood()
		t.Logf("the heap grew by %d KiB for %d requests, and by %d KiB for twice as many", first>>10, wave, second>>10)
		require.Less(t, second, int64(16<<20))
		require.Less(t, second-first, first/4)
		require.Equal(t, backlog+2, most)

		simtest.Exchange(t, client, server, 1000)
		time.Sleep(time.Second)
		simtest.Exchange(t, s.Dial(t, l), conntest.Accept(t, l), 1000)
	})
}

func TestBadPacketsAreCountedAndDropped(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r := simtest.Pair(t, cfg, 1)
		var reply *mad.REP
		r.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
			_, m, _ := mad.Decode(p.Payload)
			if p.Type == simfabric.REP {
				reply = m.(*mad.REP)
			}
			return pass
		})
		client, server := r.Setup().Pair(t)
		s := newRawHost(t, r)
		write := func(qpn uint32) []byte {
			p := ib.Packet{Opcode: ib.WriteOnly, PKey: ib.DefaultPKey, DestQP: qpn, PSN: reply.PSN + 1, Length: 4, Payload: []byte("junk")}
			return p.Append(nil)
		}
		s.send(nil, write(2)[:13], append([]byte{0xff}, write(2)[1:]...), managementPacket([]byte("short")))
		s.send(write(reply.QPN), write(reply.QPN^1), managementPacket(mad.Encode(1, &mad.RTU{IDs: mad.IDs{LocalID: 1, RemoteID: 2}})))
		r.Host("stranger").Port(0).Link().Impair(simfabric.Faults{Corrupt: 1})
		s.send(write(reply.QPN))
		time.Sleep(time.Millisecond)

		got := r.B.Stats()
		got.Sent, got.Received = 0, 0
		require.Equal(t, simfabric.HostStats{Malformed: 4, Unsolicited: 3, Corrupt: 1}, got)
		simtest.Exchange(t, client, server, 1000)
	})
}
