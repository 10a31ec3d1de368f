package qos_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestDomains(t *testing.T) {
	set := qos.Switch.And(qos.Port, "Rack", "rack, port")
	assert.Equal(t, qos.Domains("port,rack,switch"), set)
	assert.Equal(t, []qos.Domains{qos.Port, "rack", qos.Switch}, set.Kinds())
	assert.True(t, set.Has("switch,rack"))
	assert.False(t, set.Has(qos.Port.And(qos.Device)))
	var many qos.Domains
	for i := range 17 {
		many = many.And(qos.Domains(fmt.Sprint("k", i)))
	}
	checkParser(t, qos.ParseDomains,
		map[string]qos.Domains{"": "", "none": "", "Port+device | rack": "device,port,rack", "example.com/zone": "example.com/zone"},
		map[string]string{"rack=1": "bad kind", "a\x1bb": `\x1b`, strings.Repeat("a", 64): "bad kind", string(many): "limit of 16"})
}

func TestComponentIdentity(t *testing.T) {
	at := func(kind qos.Domains, side qos.Side, source qos.Source) qos.Component {
		return qos.Component{Kind: kind, Side: side, Name: "x", Source: source}
	}
	assert.NotEqual(t, at(qos.Port, qos.Local, qos.Reported).Identity(), at(qos.Port, qos.Remote, qos.Reported).Identity())
	assert.Equal(t, at("rack", qos.Local, qos.Configured).Identity(), at("rack", qos.Remote, qos.Reported).Identity())
	assert.Equal(t, `remote port "x"`, at(qos.Port, qos.Remote, qos.Reported).String())
	assert.Equal(t, `rack "x"`, at("rack", qos.Remote, qos.Reported).String())
}

func FuzzParseDomains(f *testing.F) { fuzzParser(f, qos.ParseDomains, "port+Rack", "none") }
