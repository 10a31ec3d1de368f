//go:build lab

package rollout

import (
	"flag"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

var hold = flag.Duration("hold", 0, "the least `time` for which each mix of versions runs")

// withFleet runs test in parallel, in a network namespace of its own.
func withFleet(t *testing.T, name string, s setup, test func(f *fleet)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		if lab.Isolate(t, lab.Args("-hold "+hold.String())) {
			s.hold = *hold
			test(startFleet(t, s))
		}
	})
}

// Between them, the two orders make each change that one side can make while the other stays as it is.
func serversFirst(f *fleet) {
	f.rollServers(newVersion)
	f.rollClients(newVersion)
	f.rollClients(oldVersion)
	f.rollServers(oldVersion)
	f.finish()
}

func clientsFirst(f *fleet) {
	f.rollClients(newVersion)
	f.rollServers(newVersion)
	f.forgetOldServers()
	f.rollServers(oldVersion)
	f.rollClients(oldVersion)
	f.finish()
}

// restart is the control: a rollout that changes nothing.
func restart(f *fleet) {
	f.rollServers(oldVersion)
	f.rollClients(oldVersion)
	f.finish()
}

func rollInBothOrders(t *testing.T, name string, s setup) {
	withFleet(t, name+"_servers_first", s, serversFirst)
	withFleet(t, name+"_clients_first", s, clientsFirst)
	withFleet(t, name+"_control", s, restart)
}

func TestLabRollout(t *testing.T) {
	t.Parallel()
	rollInBothOrders(t, "http", setup{protocol: "http", upgrade: true})
	rollInBothOrders(t, "smtp", setup{protocol: "smtp"})
}

// The first process to change breaks the service. Each case has the protocol that fails at once.
// With the other, both ends wait until a timeout.
func TestLabRolloutFailsWithoutPlainTCP(t *testing.T) {
	t.Parallel()
	awaitFailure := func(f *fleet) {
		for began := time.Now(); len(f.failures) == 0; f.round() {
			require.Less(f.t, time.Since(began), lab.Patience, "no request has failed")
		}
		f.t.Log(f.failures[0])
	}
	withFleet(t, "server", setup{protocol: "http"}, func(f *fleet) {
		f.replaceServer(0, rdmaOnly)
		awaitFailure(f)
	})
	withFleet(t, "client", setup{protocol: "smtp"}, func(f *fleet) {
		f.replaceClient(0, rdmaOnly)
		awaitFailure(f)
	})
}

// .ci/long runs this one.
func TestLongRollout(t *testing.T) {
	far := lab.Shape{RoundTrip: 80 * time.Millisecond, LossPercent: 2}
	for name := range protocols {
		rollInBothOrders(t, name+"_far", setup{protocol: name, shape: far, awaitsRecheck: true})
		rollInBothOrders(t, name+"_proxy", setup{protocol: name, proxy: true, upgrade: true})
	}
}
