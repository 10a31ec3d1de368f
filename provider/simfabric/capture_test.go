package simfabric_test

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/gopacket/layers"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/wire/dissect"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// captures returns pcap files of one connection of the class LowLatency.
func captures(t *testing.T) map[string][]byte {
	files := map[string][]byte{}
	for _, name := range []string{"IPv4", "IPv6", "InfiniBand"} {
		synctest.Test(t, func(t *testing.T) {
			cfg := simfabric.Config{Faults: simfabric.Faults{Delay: time.Millisecond}}
			if name == "InfiniBand" {
				cfg.Kind = simfabric.InfiniBand
			}
			r := simtest.Pair(t, cfg, 1)
			for i, p := range []*simfabric.Port{r.A.Port(0), r.B.Port(0)} {
				if name == "IPv6" {
					p.RemoveAddr(p.Addr())
					p.AddAddr(netip.AddrFrom16([16]byte{0: 0xfd, 15: byte(i + 1)}))
				}
			}
			var file bytes.Buffer
			stop, s := r.Capture(&file), r.Setup()
			s.Dialer.Class = qos.LowLatency
			client, server := s.Pair(t)
			data := conntest.Bytes(1, 10_001)
			_, err := client.Write(data)
			require.NoError(t, errors.Join(err, client.Close()))
			conntest.RequireStream(t, server, data)
			time.Sleep(time.Second)
			require.NoError(t, stop())

			files[name] = slices.Clone(file.Bytes())
			simtest.Transfer(t, s, 10)
			require.Equal(t, len(files[name]), file.Len(), "written after stop")
		})
	}
	return files
}

func TestGopacketDecodesACapture(t *testing.T) {
	for name, file := range captures(t) {
		packets, err := dissect.ReadCapture(bytes.NewReader(file))
		require.NoError(t, err, name)
		var messages []string
		var times []time.Time
		var payload []byte
		for _, p := range packets {
			bth := p.Layer(dissect.LayerTypeBTH).(*dissect.BTH)
			require.Equal(t, dissect.ICRC(p), bth.ICRC, name)
			if m, ok := p.Layer(dissect.LayerTypeMAD).(*dissect.MAD); ok && m.Kind == "" {
				continue // the administrator's
			} else if ok {
				messages, times = append(messages, m.Kind), append(times, p.Metadata().Timestamp)
			}
			payload = append(payload, bth.Payload...)
			if ip, ok := p.NetworkLayer().(*layers.IPv4); ok {
				require.Equal(t, qos.LowLatency.TrafficClass(), ip.TOS)
			} else if ip, ok := p.NetworkLayer().(*layers.IPv6); ok {
				require.Equal(t, qos.LowLatency.TrafficClass(), ip.TrafficClass)
			} else {
				require.EqualValues(t, 1, p.Layer(dissect.LayerTypeLRH).(*dissect.LRH).ServiceLevel)
			}
		}
		require.Equal(t, []string{"REQ", "REP", "RTU", "DREQ", "DREP"}, messages, name)
		require.Equal(t, 2*time.Millisecond, times[1].Sub(times[0]), name)
		require.True(t, bytes.Contains(payload, conntest.Bytes(1, 1000)), name)
		require.InDelta(t, 10_001+5*256, len(payload), 200, name) // with the messages and the extended headers
	}
}

type brokenWriter struct{ room int }

var errFull = errors.New("full")

func (w *brokenWriter) Write(b []byte) (int, error) {
	w.room--
	if w.room < 0 {
		return 0, errFull
	}
	return len(b), nil
}

func TestACaptureThatFailsHarmsNothing(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		r, w := simtest.Pair(t, cfg, 1), &brokenWriter{room: 3}
		stop := r.Capture(w)
		simtest.Transfer(t, r.Setup(), 1000)
		require.ErrorIs(t, stop(), errFull)
		require.Equal(t, -1, w.room)
	})
}
