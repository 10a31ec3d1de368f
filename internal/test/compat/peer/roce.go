//go:build lab

package main

import (
	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// watchableRoCE sends each packet by itself, so that the test can see or drop it.
// Its buffer is within Linux's default limit, and has room for one bulk sender but
// not for two.
func watchableRoCE() provider.Provider {
	return roce.Software(roce.Config{DisableOffload: true, SocketBuffer: 140 * kib})
}

// roceCredits keeps data flowing while the test reads both ends' acks.
func roceCredits(e *end) {
	c := e.open(e.settings(watchableRoCE()))
	e.exchangeDuring(c, "watch")
	e.closeInOrder(c)
}

// roceTurns sends from two addresses at once, so that the listener has them take
// turns, while the test reads the packets.
func roceTurns(e *end) {
	d, lc := e.settings(watchableRoCE())
	l := e.listen(lc)
	first := e.connect(d, l)
	d.Source = e.source.Next()
	second := e.connect(d, l)

	var watched <-chan struct{}
	if e.dials {
		watched = ask("watch")
	}
	data := pattern("turns", 2*mib)
	transfer := func(c *conn.Conn) {
		if e.dials {
			must(c.Write(data))
		} else {
			expectData(c, data)
		}
	}
	for !e.other.agree(!e.dials || isClosed(watched)) {
		done := background(func() { transfer(first) })
		transfer(second)
		<-done
	}
	e.closeInOrder(first)
	e.closeInOrder(second)
}

// roceLoss has both ends recover lost packets by NAKs and retransmission.
func roceLoss(e *end) {
	c := e.open(e.settings(watchableRoCE()))
	e.request("drop")
	e.exchange(c, 2*mib)
	e.exchangeUntil(c, func() bool {
		stats := roce.SoftwareStats()
		return stats.OutOfSequence > 0 && stats.Retransmitted > 0
	})
	e.request("mend")
	e.closeInOrder(c)
}

// roceDisconnectAcks has the test drop the dialer's acks. The listener's Send then
// succeeds only by the sequence number in the dialer's disconnect request.
func roceDisconnectAcks(e *end) {
	ep := e.openEndpoint(conn.EndpointConfig{})
	e.request("drop")
	message := []byte("never acknowledged")
	if !e.dials {
		check(ep.Send(ctx, message))
		return
	}
	buf := make([]byte, len(message))
	must(ep.Receive(ctx, buf))
	sameBytes("the Send", buf, message)
	ep.Abort()
}
