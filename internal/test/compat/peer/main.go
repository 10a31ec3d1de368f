//go:build lab

// Command peer plays one end of a scenario of the compatibility suite. The suite
// builds it with each release and with the working tree, so it may use only the
// standard library and the public API of the oldest release.
//
// The dialer and the listener run the same function for a scenario. They keep in
// step by exchanging lines on file descriptors 3 and 4, so that they never depend
// on the connection under test or on timing. The dialer asks the test for changes
// to the network on its standard output. A failed check is a panic.
package main

import (
	"flag"
	"fmt"
	"log"
	"net/netip"
	"runtime/debug"
	"time"
)

var scenarios = map[string]func(*end){
	"stream-bulk":          streamBulk,
	"stream-small-writes":  streamSmallWrites,
	"stream-close":         streamClose,
	"stream-abort":         streamAbort,
	"stream-class":         streamClass,
	"stream-race":          streamRace,
	"stream-refusals":      streamRefusals,
	"stream-defaults":      streamDefaults,
	"stream-idle":          streamIdle,
	"iwarp-options":        iwarpOptions,
	"multipath-close":      multipathClose,
	"multipath-abort":      multipathAbort,
	"multipath-restart":    multipathRestart,
	"multipath-stripe":     multipathStripe,
	"multipath-failover":   multipathFailover,
	"multipath-warning":    multipathWarning,
	"multipath-frames":     multipathFrames,
	"multipath-idle":       multipathIdle,
	"multipath-idle-cut":   multipathIdleCut,
	"multipath-killed":     multipathKilled,
	"probe-listing":        probeListing,
	"probe-refused":        probeRefused,
	"datagram-plain":       datagramPlain,
	"datagram-connected":   datagramConnected,
	"datagram-reconnect":   datagramReconnect,
	"datagram-shortage":    datagramShortage,
	"endpoint-handshake":   endpointHandshake,
	"endpoint-operations":  endpointOperations,
	"roce-credits":         roceCredits,
	"roce-turns":           roceTurns,
	"roce-loss":            roceLoss,
	"roce-disconnect-acks": roceDisconnectAcks,
}

func main() {
	e := &end{}
	name := flag.String("scenario", "", "the scenario to play")
	limit := flag.Duration("limit", time.Minute, "how long the scenario may take")
	flag.BoolVar(&e.dials, "dial", false, "play the dialer, and not the listener")
	flag.BoolVar(&e.released, "released", false, "this end is built with a release")
	flag.BoolVar(&e.restarted, "restarted", false, "continue the scenario after this end's restart")
	flag.StringVar(&e.enabled, "enable", "", "the `fields` that the working tree's end sets to true, with commas between")
	flag.StringVar(&e.network, "network", "", "iwarp or roce")
	flag.TextVar(&e.source, "source", netip.Addr{}, "the dialer's address")
	flag.TextVar(&e.address, "address", netip.AddrPort{}, "the listener's address")
	flag.TextVar(&e.second, "second", netip.Addr{}, "the listener's address on a second link, if it has one")
	flag.Parse()
	log.SetFlags(0)

	scenario := scenarios[*name]
	require(scenario != nil, "there is no scenario %q", *name)
	time.AfterFunc(*limit, func() {
		debug.SetTraceback("all")
		log.Panicf("the scenario has not finished after %v", *limit)
	})
	e.other = openControl()
	scenario(e)
	e.other.finish()
	fmt.Println("passed")
}
