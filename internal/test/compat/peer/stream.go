//go:build lab

package main

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/qos"
)

// streamBulk has both windows grow, shrink and grow again. A window's memory is
// freed only after the reclaim and yield messages, which plain rsockets lacks.
func streamBulk(e *end) {
	c := e.open(e.settings())
	firstWindow := c.Stats().Window
	firstMemory := conn.ReadProcessStats().RegisteredBytes
	hasGrown := func() bool { return c.Stats().Window > firstWindow }
	e.exchange(c, 16*mib)
	e.exchangeUntil(c, hasGrown)

	// The peer's messages are handled while a Read waits.
	ours, theirs := e.nextData(kib)
	read := background(func() { expectData(c, theirs) })
	waitUntil(func() bool { return !hasGrown() && conn.ReadProcessStats().RegisteredBytes <= firstMemory })
	e.other.meet("shrunk")
	must(c.Write(ours))
	<-read

	e.exchangeUntil(c, hasGrown)
	e.closeInOrder(c)
}

// streamSmallWrites sends enough messages for the 16-bit credit limit to wrap.
func streamSmallWrites(e *end) {
	c := e.open(e.settings())
	const messages, size = 1<<16 + 1000, 3
	data := pattern("small writes", messages*size)
	if e.dials {
		for message := range slices.Chunk(data, size) {
			must(c.Write(message))
		}
	} else {
		expectData(c, data)
	}
	e.closeInOrder(c)
}

func streamClose(e *end) {
	d, lc := e.settings()
	l := e.listen(lc)
	checkClose(e, func() *conn.Conn { return e.connect(d, l) })
}

// checkClose checks half-close and Close, each begun by the dialer and by the listener.
func checkClose(e *end, connect func() *conn.Conn) {
	for _, first := range []bool{e.dials, !e.dials} {
		checkHalfClose(connect(), first)
		checkFullClose(e, connect(), first)
	}
}

func checkHalfClose(c *conn.Conn, first bool) {
	request := pattern("request", 300*kib)
	response := pattern("response", mib)
	if first {
		must(c.Ping(ctx))
		must(c.Write(request))
		check(c.CloseWrite())
		expectData(c, response)
		expectEOF(c)
	} else {
		expectData(c, request)
		expectEOF(c)
		must(c.ReadFrom(bytes.NewReader(response)))
	}
	check(c.Close())
}

// checkFullClose has one end write and close before the other has read anything.
func checkFullClose(e *end, c *conn.Conn, first bool) {
	data := pattern("last words", 200*kib)
	if first {
		must(c.Write(data))
		check(c.Close())
		e.other.meet("closed")
		return
	}
	e.other.meet("closed")
	expectData(c, data)
	expectEOF(c)
	_, err := c.Write(data)
	failsWith("a Write after the peer's Close", err, syscall.EPIPE)
	check(c.Close())
}

func streamAbort(e *end) {
	d, lc := e.settings()
	l := e.listen(lc)
	checkAbort(e, func() *conn.Conn { return e.connect(d, l) })
}

// checkAbort has each end abort in turn. A plain rsockets peer would be sent an
// orderly end, so the error also shows that the extensions are in use.
func checkAbort(e *end, connect func() *conn.Conn) {
	for _, aborts := range []bool{e.dials, !e.dials} {
		c := connect()
		e.exchange(c, 100*kib)
		e.other.meet("aborting")
		if !aborts {
			_, err := c.Read(make([]byte, 1))
			failsWith("a Read after the peer's Abort", err, conn.ErrPeerLost)
		}
		c.Abort()
	}
}

// streamClass checks that the listener follows the class in the dialer's handshake.
func streamClass(e *end) {
	d, lc := e.settings()
	l := e.listen(lc)
	// Between them, these set each of the six bits.
	for _, dscp := range []int{0b101010, 0b010101} {
		d.Class = must(qos.NewClass(dscp, 0))
		c := e.connect(d, l)
		equal("the DSCP", int(c.Info().Class.DSCP()), dscp)
		equal("ClassApplied", c.Info().ClassApplied, true)
		e.exchange(c, kib)
		e.closeInOrder(c)
	}
}

// streamRace has the first provider finish its handshake and still lose the race.
// The listener must hold that stream back, and accept the one that is committed.
func streamRace(e *end) {
	providers := e.bothNetworks()
	loser, winner := providers[0], providers[1]
	d, lc := e.settings(providers...)
	loserConnected := make(chan struct{})
	raceOver := make(chan struct{})
	d.FallbackDelay = time.Millisecond
	d.Trace = &conn.Trace{
		StageStart: func(step conn.Step) {
			if step.Provider == winner {
				<-loserConnected
			}
		},
		StageDone: func(step conn.Step, _ time.Duration, err error) {
			if step.Provider == loser && step.Stage == conn.StageConnect {
				check(err)
				close(loserConnected)
				<-raceOver
			}
		},
	}
	dropped := make(chan conn.Attempt, 1)
	lc.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { offer(dropped, a) }}

	c := e.open(d, lc)
	close(raceOver)
	equal("the winner's network", c.Info().Network, winner.Network())
	if !e.dials {
		equal("the dropped attempt's network", (<-dropped).Provider.Network(), loser.Network())
	}
	e.exchange(c, 100*kib)
	e.closeInOrder(c)
}

// streamDefaults has the system's providers at both ends. The working tree's dialer then asks
// for shared memory, and its listener would offer that. A release must take no notice.
func streamDefaults(e *end) {
	d, lc := e.settings()
	d.Providers, lc.Providers = nil, nil
	failures := make(chan conn.Attempt, 1)
	lc.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { offer(failures, a) }}
	d.FallbackDelay = failureTimeout
	l := e.listen(lc)
	c := e.connect(d, l)
	equal("the network", c.Info().Network, "iwarp")
	equal("the number of failed requests", len(failures), 0)
	e.other.meet("counted")
	if e.dials && !e.released {
		isReason := func(a conn.Attempt) bool { return strings.Contains(a.String(), "did not offer shared memory") }
		require(slices.ContainsFunc(c.Info().Others, isReason), "%v does not explain shared memory", c.Info().Others)
		_, err := d.Dial("shm", e.address.String())
		failsWith("a dial that insists on shared memory", err, conn.ErrNoListener)
	}
	e.closeInOrder(c)
	checkAbort(e, func() *conn.Conn { return e.connect(d, l) })
}

// The codes in a listener's rejection, from docs/wire.md.
const (
	codeNotAStream  = 1
	codeBacklogFull = 2
)

// expectRejection checks the private data of a rejection, which RoCE pads with zeros.
func expectRejection(err error, code byte) {
	rejection, ok := errors.AsType[*conn.RejectError](err)
	require(ok && len(rejection.Data) >= 6, "%v is not a rejection with a reason", err)
	equal("the rejection's tag", string(rejection.Data[:4]), "RDMC")
	require(rejection.Data[4] >= 1, "the rejection has no version")
	equal("the rejection's code", rejection.Data[5], code)
}

func streamRefusals(e *end) {
	d, lc := e.settings()
	lc.Backlog = 1
	l := e.listen(lc)
	if !e.dials {
		e.other.meet("refused")
		for range 2 {
			c := must(l.Accept())
			e.exchange(c, kib)
			e.closeInOrder(c)
		}
		return
	}

	unusedPort := netip.AddrPortFrom(e.address.Addr(), 1)
	_, err := d.Dial("rdma", unusedPort.String())
	failsWith("a dial of an unused port", err, conn.ErrNoListener)

	_, err = d.DialEndpoint(ctx, "rdma", e.address.String(), conn.EndpointConfig{})
	failsWith("an endpoint's dial of a stream listener", err, conn.ErrRejected)
	expectRejection(err, codeNotAStream)

	// The first stream fills the backlog, so the second dial retries until that is accepted.
	first := must(d.Dial("rdma", e.address.String()))
	retries := make(chan error, 1)
	d.Trace = &conn.Trace{Retry: func(a conn.Attempt, _ time.Duration) { offer(retries, a.Err) }}
	accepted := background(func() {
		expectRejection(<-retries, codeBacklogFull)
		e.other.meet("refused")
	})
	second := must(d.Dial("rdma", e.address.String()))
	<-accepted
	e.exchange(first, kib)
	e.closeInOrder(first)
	e.exchange(second, kib)
	e.closeInOrder(second)
}

// streamIdle stays silent for longer than the dialer's failure timeout, so the
// stream survives only if the listener answers keepalives.
func streamIdle(e *end) {
	d, lc := e.settings()
	// From 5 s up, software iWARP leaves keepalives to TCP.
	d.FailureTimeout = 4900 * time.Millisecond
	c := e.open(d, lc)
	e.exchange(c, kib)
	time.Sleep(d.FailureTimeout * 11 / 10)
	if e.dials && e.network == "roce" {
		require(roce.SoftwareStats().Keepalives > 0, "no keepalive was sent")
	}
	e.exchange(c, kib)
	e.closeInOrder(c)
}

// iwarpOptions dials with each setting that changes MPA's handshake or frames.
func iwarpOptions(e *end) {
	_, lc := e.settings(iwarp.Software(iwarp.Config{DisableCRC: true}))
	l := e.listen(lc)
	for _, config := range []iwarp.Config{{DisableCRC: true}, {MPARevision: 1}, {MaxFPDU: 1000}} {
		d, _ := e.settings(iwarp.Software(config))
		c := e.connect(d, l)
		e.exchange(c, mib)
		e.closeInOrder(c)
	}
}
