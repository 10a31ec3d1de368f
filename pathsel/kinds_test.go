package pathsel_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestKindsAreJudgedByThePaths(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		refusal := func(text string) string {
			_, err := pathsel.Select(w.list(), parse(t, text))
			var noPath *pathsel.NoPathError
			require.ErrorAs(t, err, &noPath, text)
			return noPath.Reason
		}
		label := func(kind qos.Domains, first, second string) {
			w.Labels = append(w.Labels,
				qos.Label{Kind: kind, Name: first, Interface: "sim0p1"}, qos.Label{Kind: kind, Name: second, Interface: "sim1p1"})
		}
		label("power", "a", "b")
		assert.Equal(t, `no path has a failure domain of the kind "swich": did you mean "switch"?`, refusal("survive=swich"))
		assert.Contains(t, refusal("survive=port,powr"), `did you mean "power"?`)
		assert.Contains(t, refusal("survive=port,stripe"), `did you mean "stripe=on"?`)
		assert.Contains(t, refusal("survive=port please"), `"please": a label can add it to port, device, switch, cable, power`)
		assert.Contains(t, w.choose(parse(t, "prefer-survive=swich"))[0].Notes[0], `did you mean "switch"?`)

		assert.Equal(t, qos.Device.And(qos.Port), w.choose(parse(t, "survive=nic,ports"))[0].Need.Survive)
		plan, err := w.Require(parse(t, "survive=nic")).Plan(t.Context(), conn.PathRequest{Network: "rdma", Address: w.address})
		require.NoError(t, err)
		assert.Equal(t, qos.Device, plan.Survive, "a replacement path must be checked against the same kind")

		label("swich", "a", "b")
		label("nic", "same", "same")
		assert.Len(t, w.choose(parse(t, "survive=swich")), 2)
		assert.Contains(t, refusal("survive=nic"), `nic "same"`)
	})
}

func TestLabelOnNoInterface(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.Labels = []qos.Label{{Kind: "pdu", Name: "a", Interface: "sim0p1"}, {Kind: "pdu", Name: "b", Interface: "smi1p1"}}
		const mistake = `this host has no interface "smi1p1": did you mean "sim1p1"?`
		assert.Contains(t, w.list()[0].Notes, `the label "pdu=b@smi1p1" covers nothing, since `+mistake)
		d := w.dialer(w.Require(qos.Requirements{Survive: "pdu"}))
		_, err := d.DialContext(t.Context(), "rdma", w.address)
		require.ErrorContains(t, err, mistake)
	})
}
