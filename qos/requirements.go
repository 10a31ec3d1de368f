package qos

import (
	"errors"
	"fmt"
	"time"
)

// Requirements say what a connection needs of its paths. A zero field asks for
// nothing. A path whose figure is unknown does not meet a limit on that figure.
type Requirements struct {
	// MaxLatency limits the round trip of a small message, on every path used.
	MaxLatency time.Duration
	// MinBandwidth must be available in both directions, even after one of the failures
	// in Survive. If no single path has it, several are used at once.
	MinBandwidth Rate
	// MinMTU is the payload, in bytes, that one packet must be able to carry.
	MinMTU int
	// Survive lists the kinds of component whose failure, one at a time, the connection
	// must survive. That takes at least two paths that are known to share no component
	// of those kinds, at either end.
	Survive Domains

	// ServiceRate caps what the connection writes and, separately, what it reads.
	ServiceRate Rate
	// Class is the connection's traffic class.
	Class Class

	// Prefer chooses among the paths that meet the limits above.
	Prefer Preferences
}

// Preferences choose among acceptable paths. They never make a choice fail.
type Preferences struct {
	// Best is the figure by which paths are ranked.
	Best Goal
	// Survive asks for a second path, if there is one, that shares as few components
	// of these kinds as possible with the first.
	Survive Domains
	// Stripe asks to send on further acceptable paths, as long as they add bandwidth.
	Stripe bool
	// Near, if known, ranks the paths whose adapter is on this node before the others.
	Near NUMANode
}

// A Goal is a figure to rank paths by.
type Goal uint8

// The goals.
const (
	// Automatic is Latency with MaxLatency or the LowLatency class, and
	// otherwise Bandwidth.
	Automatic Goal = iota
	Latency        // the shortest round trip
	Bandwidth      // the highest bandwidth
	MTU            // the largest packets
)

// String returns "auto", "latency", "bandwidth" or "mtu".
func (g Goal) String() string { return nameOf(g, "auto", "latency", "bandwidth", "mtu") }

// MarshalText implements [encoding.TextMarshaler].
func (g Goal) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (g *Goal) UnmarshalText(text []byte) error { return unmarshal(g, text, parseGoal) }

// Validate returns an error if r is invalid whatever the network, as with a negative limit.
func (r Requirements) Validate() error {
	errs := []error{r.Survive.Validate(), r.Prefer.Survive.Validate()}
	check := func(bad bool, format string, args ...any) {
		if bad {
			errs = append(errs, fmt.Errorf("qos: "+format, args...))
		}
	}
	check(r.MaxLatency < 0, "MaxLatency %v is negative", r.MaxLatency)
	check(r.MinBandwidth < 0, "MinBandwidth %v is negative", r.MinBandwidth)
	check(r.MinMTU < 0, "MinMTU %d is negative", r.MinMTU)
	check(r.ServiceRate < 0, "ServiceRate %v is negative", r.ServiceRate)
	check(r.Class>>dscpBits > maxQoSClass, "Class %#x does not come from NewClass", uint32(r.Class))
	check(r.Prefer.Best > MTU, "Prefer.Best %v is not a goal", r.Prefer.Best)
	return errors.Join(errs...)
}
