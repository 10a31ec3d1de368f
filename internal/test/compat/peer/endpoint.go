//go:build lab

package main

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// listenEndpoint returns once the listener is listening. The result is nil at the dialer.
func (e *end) listenEndpoint(lc *conn.ListenConfig) *conn.EndpointListener {
	defer e.other.meet("listening")
	if e.dials {
		return nil
	}
	return must(lc.ListenEndpoint(ctx, "rdma", e.address.String()))
}

// openEndpoint listens, and returns this end of the first connection.
func (e *end) openEndpoint(config conn.EndpointConfig) *conn.Endpoint {
	d, lc := e.settings()
	l := e.listenEndpoint(lc)
	defer e.other.meet("connected")
	if e.dials {
		return must(d.DialEndpoint(ctx, "rdma", e.address.String(), config))
	}
	return must(must(l.Next(ctx)).Accept(ctx, config))
}

// samePrivateData allows for the zeros with which RoCE pads private data.
func samePrivateData(what string, got, want []byte) {
	sameBytes(what, bytes.TrimRight(got, "\x00"), bytes.TrimRight(want, "\x00"))
}

// endpointHandshake checks a probe, a rejection and an acceptance. The private
// data has the greatest length that RoCE carries.
func endpointHandshake(e *end) {
	request := pattern("request", 56)
	reason := pattern("rejection", 148)
	reply := pattern("reply", 196)
	d, lc := e.settings()
	l := e.listenEndpoint(lc)
	if !e.dials {
		check(must(l.Next(ctx)).Reject(reason))
		r := must(l.Next(ctx))
		samePrivateData("the request", r.PrivateData, request)
		ep := must(r.Accept(ctx, conn.EndpointConfig{PrivateData: reply}))
		equal("the listener's read depth", ep.Limits().InitiatorDepth, 5)
		e.other.meet("connected")
		_, err := ep.Receive(ctx)
		failsWith("a Receive after the peer's Close", err, conn.ErrDisconnected)
		return
	}

	p := e.onlyPath(pathsel.Config{Providers: d.Providers, Source: e.source, Timeout: probeTimeout})
	require(p.Latency.Source == qos.Measured, "the listener did not answer a probe: %v", p.Notes)

	config := conn.EndpointConfig{PrivateData: request, InitiatorDepth: 3, ResponderDepth: 5}
	_, err := d.DialEndpoint(ctx, "rdma", e.address.String(), config)
	failsWith("a rejected dial", err, conn.ErrRejected)
	rejection, _ := errors.AsType[*conn.RejectError](err)
	samePrivateData("the rejection", rejection.Data, reason)

	ep := must(d.DialEndpoint(ctx, "rdma", e.address.String(), config))
	samePrivateData("the reply", ep.PrivateData(), reply)
	equal("the dialer's read depth", ep.Limits().InitiatorDepth, 3)
	e.other.meet("connected")
	check(ep.Close())
}

// endpointOperations has each end do every operation on the other.
func endpointOperations(e *end) {
	const messageSize, regionSize = 20*kib + 1, mib + 3
	memory := make([]byte, regionSize)
	ep := e.openEndpoint(conn.EndpointConfig{
		ReceiveSize: messageSize,
		Prepare: func(ep *conn.Endpoint) ([]byte, error) {
			exposure := must(ep.Expose(memory, conn.RemoteRead|conn.RemoteWrite))
			return binary.Append(nil, binary.BigEndian, exposure.Remote())
		},
	})
	var remote conn.Remote
	must(binary.Decode(ep.PrivateData(), binary.BigEndian, &remote))
	buf := make([]byte, messageSize)

	// The message tells the peer that the Write before it has arrived.
	ourRegion, theirRegion := e.nextData(regionSize)
	ourMessage, theirMessage := e.nextData(messageSize)
	check(ep.Write(ctx, remote, ourRegion))
	check(ep.Send(ctx, ourMessage))
	n := must(ep.Receive(ctx, buf))
	sameBytes("the Send", buf[:n], theirMessage)
	sameBytes("the Write", memory, theirRegion)

	readBack := make([]byte, regionSize-1)
	check(ep.Read(ctx, remote.At(1), readBack))
	sameBytes("the Read", readBack, ourRegion[1:])
	check(ep.Flush(ctx))
	e.other.meet("read")

	equal("support for immediate data", ep.Limits().Immediate, e.network == "roce")
	if ep.Limits().Immediate {
		checkImmediate(e, ep, remote, memory)
	}

	e.other.meet("overrunning")
	if e.dials {
		failsWith("a Read past the exposure", ep.Read(ctx, remote.At(regionSize), buf), conn.ErrAccess)
	}
}

func checkImmediate(e *end, ep *conn.Endpoint, remote conn.Remote, memory []byte) {
	const size, immediate = 5000, 0x01020304
	buf := make([]byte, size)
	for _, op := range []conn.Op{conn.OpSend, conn.OpWrite} {
		ours, theirs := e.nextData(size)
		must(ep.Do(ctx, conn.Work{Op: op, Buf: ours, Remote: remote, Immediate: immediate, HasImmediate: true}))
		done := must(ep.Do(ctx, conn.Work{Op: conn.OpReceive, Buf: buf}))
		equal("HasImmediate", done.HasImmediate, true)
		equal("the immediate data", done.Immediate, immediate)
		if op == conn.OpSend {
			sameBytes("the Send with immediate data", buf[:done.Len], theirs)
		} else {
			sameBytes("the Write with immediate data", memory[:done.Written], theirs)
		}
	}
}
