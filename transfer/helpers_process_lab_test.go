//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package transfer_test

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/ib"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// The lab's tests run on the host, which is the switch. Each node is in a process of its own, on some
// machine, and does what the test asks of it by a labCall.

var labWholeSuites = flag.Bool("whole-suites", false, "leave no variant out of the lab's tests")

// A labProcess is the test's handle on such a process.
type labProcess struct {
	*lab.Process
	machine lab.Machine
}

// labSpawn starts a process. The test has to begin with labServe.
func labSpawn(t *testing.T, m lab.Machine, options ...lab.Option) labProcess {
	return labProcess{m.Spawn(t, "node", options...), m}
}

// A labEnd is the state of such a process.
type labEnd struct {
	t    *testing.T
	node *transfer.Node
	pool *transfer.Pool

	checker *labChecker
	rounds  *labRounds
	scratch *transfer.Lease
	flood   *labFlood
}

// labServe reports whether labSpawn has started this process. If so, it first answers all calls.
func labServe(t *testing.T) bool {
	if lab.Role() == "" {
		return false
	}
	end, in := &labEnd{t: t}, json.NewDecoder(os.Stdin)
	for {
		var name string
		err := in.Decode(&name)
		if err == io.EOF {
			return true
		}
		require.NoError(t, err)
		result, err := json.Marshal(labHandlers[name](end, in))
		require.NoError(t, err)
		fmt.Printf("%s: %s\n", name, result)
	}
}

var labHandlers = map[string]func(*labEnd, *json.Decoder) any{}

// labNone stands for no argument, or no result.
type labNone struct{}

// labCall returns a function that runs f in another process. If f fails there, so does the test.
func labCall[A, R any](name string, f func(*labEnd, A) R) func(*testing.T, labProcess, A) R {
	labHandlers[name] = func(end *labEnd, in *json.Decoder) any {
		var arg A
		require.NoError(end.t, in.Decode(&arg))
		return f(end, arg)
	}
	return func(t *testing.T, p labProcess, arg A) (result R) {
		t.Helper()
		text, err := json.Marshal(arg)
		require.NoError(t, err)
		p.Send(fmt.Sprintf("%q %s", name, text))
		require.NoError(t, json.Unmarshal([]byte(p.WaitFor("^" + name + ": (.*)$")[1]), &result))
		return result
	}
}

// labQuery is labCall for a function with no argument.
func labQuery[R any](name string, f func(*labEnd) R) func(*testing.T, labProcess) R {
	call := labCall(name, func(end *labEnd, _ labNone) R { return f(end) })
	return func(t *testing.T, p labProcess) R {
		t.Helper()
		return call(t, p, labNone{})
	}
}

type labConfig struct {
	Software bool
	Addrs    []netip.Prefix
}

var labListen = labCall("listen", func(e *labEnd, c labConfig) (_ labNone) {
	cfg := transfer.Config{Advertise: c.Addrs}
	cfg.Providers = []provider.Provider{ib.Adapters(), roce.Adapters(), iwarp.Adapters()}
	if c.Software {
		cfg.Providers = []provider.Provider{roce.Software(roce.Config{}), iwarp.Software(iwarp.Config{})}
	}
	var err error
	e.node, err = transfer.Listen(e.t.Context(), "rdma", "0.0.0.0:0", cfg)
	require.NoError(e.t, err)
	e.pool, err = e.node.Register(make([]byte, labPoolSize))
	require.NoError(e.t, err)
	return
})

var labClose = labQuery("close", func(e *labEnd) (_ labNone) {
	require.NoError(e.t, e.node.Close())
	ib.CloseIdle()
	return
})

// A labPair is an initiator and an owner, each with a node and a pool.
type labPair struct {
	initiator, owner labProcess
	rails            []lab.Rail
}

// labOpen gives both processes a node on the rails, until the test ends.
func labOpen(t *testing.T, initiator, owner labProcess, rails ...lab.Rail) labPair {
	for _, p := range []labProcess{initiator, owner} {
		cfg := labConfig{Software: p.machine == lab.Host}
		for _, r := range rails {
			cfg.Addrs = append(cfg.Addrs, netip.PrefixFrom(p.machine.Addr(r), 32))
		}
		labListen(t, p, cfg)
		t.Cleanup(func() {
			if p.isRunning() {
				labClose(t, p)
			}
		})
	}
	return labPair{initiator, owner, rails}
}

func (p labProcess) isRunning() bool {
	return errors.Is(p.Exit(time.Millisecond), os.ErrDeadlineExceeded)
}
