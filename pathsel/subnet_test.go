package pathsel_test

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestSubnetFromAddressToStream(t *testing.T) {
	inWorld(t, subnet(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.Class = qos.Bulk
		paths, err := w.Enumerate(t.Context(), "ib", w.address)
		require.NoError(t, err)
		require.Len(t, paths, 16)
		require.Equal(t, 1, w.Stats().PathQueries)

		time.Sleep(time.Hour) // the paths outlast every cache
		for _, p := range paths {
			ib := p.InfiniBand
			seen := map[[3]int]bool{}
			w.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
				if p.Type == simfabric.Data || p.Type == simfabric.Ack {
					seen[[3]int{int(p.SourceLID), int(p.DestinationLID), int(p.ServiceLevel)}] = true
				}
				return pass
			})
			// Cut every route but those that were listed.
			for _, spine := range []*simfabric.Switch{w.Switch("spine1"), w.Switch("spine2")} {
				for leaf, route := range map[string][]provider.Hop{"leaf1": ib.Forward, "leaf3": ib.Return} {
					up := spine.LinkTo(w.Switch(leaf)).To(spine)
					up.Mend()
					if route[1].Name != spine.String() {
						up.Cut()
					}
				}
			}
			d := w.dialer(pathsel.Use(p))
			d.Class = qos.Bulk
			info := dialAndEcho(t, d, "ib", w.address)
			time.Sleep(time.Second)
			synctest.Wait() // the close has sent its last packets from the background
			w.Filter(nil)
			from, to := int(ib.SourceLID), int(ib.DestinationLID)
			assert.Equal(t, map[[3]int]bool{{from, to, 11}: true, {to, from, 11}: true}, seen)
			assert.Equal(t, p.String(), info.Path.String())
			assert.True(t, info.ClassApplied)
		}
		assert.Equal(t, 1, w.Stats().PathQueries, "kept paths cost no query")
	})
}

func TestSubnetRequireAvoidsANarrowLink(t *testing.T) {
	inWorld(t, subnet(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		for narrow, wide := range map[string]string{"spine1": "spine2", "spine2": "spine1"} {
			w.Switch("leaf3").LinkTo(w.Switch(narrow)).SetRate(25 * qos.Gbps)
			w.Switch("leaf3").LinkTo(w.Switch(wide)).SetRate(100 * qos.Gbps)
			time.Sleep(2 * time.Minute)
			ib := w.dialAndEcho(pathsel.Require(qos.Requirements{MinBandwidth: 50 * qos.Gbps, Class: qos.Bulk})).Path.InfiniBand
			assert.Equal(t, []string{wide, wide}, []string{ib.Forward[1].Name, ib.Return[1].Name})
			assert.EqualValues(t, 11, ib.ServiceLevel)
		}
	})
}

func TestSubnetSurvivesASwitchWithTwoPorts(t *testing.T) {
	need := qos.Requirements{Survive: qos.Switch}
	inWorld(t, subnet(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		d := w.dialer(pathsel.Require(need))
		_, err := d.Dial("ib", w.address)
		require.ErrorContains(t, err, `every acceptable path depends on switch "leaf1", switch "leaf3"`)
	})
	inWorld(t, subnet(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		require.Len(t, w.list(), 64)
		d := w.dialer(pathsel.Require(need))
		for _, name := range []string{"leaf1", "leaf2", "leaf3", "leaf4", "spine1", "spine2"} {
			c, err := d.Dial("ib", w.address)
			require.NoError(t, err)
			w.Switch(name).Cut()
			data := conntest.Bytes(1, 10_000)
			_, err = c.Write(data)
			require.NoError(t, err, name)
			conntest.RequireStream(t, io.LimitReader(c, int64(len(data))), data)
			w.Switch(name).Mend()
			require.NoError(t, c.Close(), name)
		}
		time.Sleep(time.Minute) // for the server's ends to finish
	})
}
