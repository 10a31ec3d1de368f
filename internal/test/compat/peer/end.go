//go:build lab

package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// failureTimeout is longer than a scenario may take. So a busy machine does not
// look like a dead peer, and a timeout cannot stand in for a message that one end
// did not understand.
const failureTimeout = 3 * time.Minute

const (
	kib = 1 << 10
	mib = 1 << 20
)

// ctx never ends, because the whole process has a time limit.
var ctx = context.Background()

// An end is this process's part in a scenario.
type end struct {
	dials     bool
	released  bool
	restarted bool
	enabled   string
	network   string
	source    netip.Addr
	address   netip.AddrPort
	second    netip.Addr
	other     *control
	// exchanges counts the calls of exchange, so that each has different data.
	exchanges int
}

func software(network string) provider.Provider {
	if network == "roce" {
		return roce.Software(roce.Config{})
	}
	return iwarp.Software(iwarp.Config{})
}

// bothNetworks returns the scenario's provider, followed by the other one.
func (e *end) bothNetworks() []provider.Provider {
	providers := []provider.Provider{software("iwarp"), software("roce")}
	if e.network == "roce" {
		slices.Reverse(providers)
	}
	return providers
}

// settings returns the defaults for both ends. Given no providers, it uses the
// scenario's network.
func (e *end) settings(providers ...provider.Provider) (*conn.Dialer, *conn.ListenConfig) {
	if len(providers) == 0 {
		providers = append(providers, software(e.network))
	}
	d := &conn.Dialer{Providers: providers, FailureTimeout: failureTimeout, Source: e.source}
	lc := &conn.ListenConfig{Providers: providers, FailureTimeout: failureTimeout}
	if !e.released && e.enabled != "" {
		for name := range strings.SplitSeq(e.enabled, ",") {
			field(d, name).SetBool(true)
			field(lc, name).SetBool(true)
		}
		// On a busy machine, a dialer could otherwise be taken for a silent plain client.
		field(lc, "PlainTCPWait").SetInt(int64(time.Minute))
	}
	return d, lc
}

// field finds a setting by its name, because this program has to compile with
// releases that lack it.
func field[T conn.Dialer | conn.ListenConfig](settings *T, name string) reflect.Value {
	return reflect.ValueOf(settings).Elem().FieldByName(name)
}

// listen returns once the listener is listening. The result is nil at the dialer.
// A listener with a second link serves all its addresses.
func (e *end) listen(lc *conn.ListenConfig) net.Listener {
	defer e.other.meet("listening")
	if e.dials {
		return nil
	}
	address := e.address
	if e.second.IsValid() {
		address = netip.AddrPortFrom(netip.IPv4Unspecified(), address.Port())
		lc.Advertise.Only = []netip.Prefix{netip.PrefixFrom(e.address.Addr(), 32), netip.PrefixFrom(e.second, 32)}
	}
	return must(lc.Listen(ctx, "rdma", address.String()))
}

// connect returns this end of a new stream.
func (e *end) connect(d *conn.Dialer, l net.Listener) *conn.Conn {
	defer e.other.meet("connected")
	if e.dials {
		return must(d.Dial("rdma", e.address.String())).(*conn.Conn)
	}
	return must(l.Accept()).(*conn.Conn)
}

// open listens, and returns this end of the first stream.
func (e *end) open(d *conn.Dialer, lc *conn.ListenConfig) *conn.Conn {
	return e.connect(d, e.listen(lc))
}

// pattern returns bytes that both ends can compute from the same name.
func pattern(name string, size int) []byte {
	data := make([]byte, size)
	must(rand.NewChaCha8(sha256.Sum256([]byte(name))).Read(data))
	return data
}

// nextData returns what this end and the other end send in the next exchange.
func (e *end) nextData(size int) (ours, theirs []byte) {
	e.exchanges++
	ours = pattern(fmt.Sprint(e.exchanges, e.dials), size)
	theirs = pattern(fmt.Sprint(e.exchanges, !e.dials), size)
	return ours, theirs
}

func expectData(r io.Reader, want []byte) {
	got := make([]byte, len(want))
	must(io.ReadFull(r, got))
	sameBytes("the stream", got, want)
}

// exchange sends size bytes each way at once, and checks those that arrive.
func (e *end) exchange(c net.Conn, size int) {
	ours, theirs := e.nextData(size)
	written := background(func() { must(c.Write(ours)) })
	expectData(c, theirs)
	<-written
}

// exchangeUntil keeps data flowing until the condition holds at both ends.
func (e *end) exchangeUntil(c net.Conn, condition func() bool) {
	for {
		e.exchange(c, mib)
		if e.other.agree(condition()) {
			return
		}
	}
}

// exchangeDuring keeps data flowing while the test carries out a request.
func (e *end) exchangeDuring(c net.Conn, request string) {
	var done <-chan struct{}
	if e.dials {
		done = ask(request)
	}
	e.exchangeUntil(c, func() bool { return !e.dials || isClosed(done) })
}

// request returns at both ends once the test has carried out a request.
func (e *end) request(request string) {
	e.other.meet("before " + request)
	if e.dials {
		<-ask(request)
	}
	e.other.meet("after " + request)
}

func expectEOF(r io.Reader) {
	_, err := r.Read(make([]byte, 1))
	equal("the error at the end of the stream", err, io.EOF)
}

// closeInOrder has the dialer close, and then the listener.
func (e *end) closeInOrder(c net.Conn) {
	e.other.meet("closing")
	if !e.dials {
		expectEOF(c)
	}
	check(c.Close())
}
