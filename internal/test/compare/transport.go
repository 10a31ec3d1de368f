//go:build linux

package main

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/compare/samehost"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/shm"
	"github.com/rdmaconn/rdmaconn/transfer"
)

// A transport is how both ends of a connection are set up.
type transport struct {
	Network, Congestion string
	NoCRC, Lossy        bool
	BusyPoll            time.Duration
	// PlainDialer and PlainListener put package conn at that end of a TCP connection.
	PlainDialer, PlainListener bool
	// SameHost, if not empty, takes the place of all the other fields.
	SameHost samehost.Network
}

func (t transport) name() string { return cmp.Or(string(t.SameHost), t.Network) }

// parked returns t with spinning turned off.
func (t transport) parked() transport {
	t.BusyPoll = -1
	return t
}

func (t transport) providers() []provider.Provider {
	switch {
	case t.Lossy:
		return []provider.Provider{
			softib.New(lossyNetwork{udplink.Network{Buffer: udplink.StockBuffer}}, softib.Config{Exclusive: true}),
		}
	case t.Network == "roce":
		return []provider.Provider{roce.Software(roce.Config{SocketBuffer: udplink.StockBuffer})}
	case t.Network == "shm":
		return []provider.Provider{shm.New(shm.Config{})}
	}
	return []provider.Provider{iwarp.Software(iwarp.Config{DisableCRC: t.NoCRC, CongestionControl: t.Congestion})}
}

func (t transport) listenConfig() *conn.ListenConfig {
	return &conn.ListenConfig{Providers: t.providers(), BusyPoll: t.BusyPoll}
}

func (t transport) listen() (net.Listener, error) {
	if t.SameHost != "" {
		return t.SameHost.Listen()
	}
	return t.listenAt(udplink.RandomLoopback().String() + ":0")
}

func (t transport) listenAt(address string) (net.Listener, error) {
	if t.PlainListener {
		return (&conn.ListenConfig{PlainTCP: true}).Listen(context.Background(), "tcp", address)
	}
	if t.Network == "tcp" {
		lc := net.ListenConfig{Control: bench.UseCongestionControl(t.Congestion)}
		lc.SetMultipathTCP(false)
		return lc.Listen(context.Background(), "tcp", address)
	}
	return t.listenConfig().Listen(context.Background(), t.Network, address)
}

func (t transport) listenNode() (*transfer.Node, error) {
	address := udplink.RandomLoopback().String() + ":0"
	return transfer.Listen(context.Background(), t.Network, address, transfer.Config{Providers: t.providers()})
}

// dialer returns one with an address, and on RoCE a socket, of its own.
func (t transport) dialer() *conn.Dialer {
	d := &conn.Dialer{Providers: t.providers(), BusyPoll: t.BusyPoll}
	if t.Network == "roce" {
		d.Source = udplink.RandomLoopback()
	}
	return d
}

// dialing returns the function that connects to address.
func (t transport) dialing(address string) func() (net.Conn, error) {
	if t.SameHost != "" {
		return func() (net.Conn, error) { return t.SameHost.Dial(context.Background(), address) }
	}
	dial := t.dialer().Dial
	if t.Network == "tcp" {
		dial = (&net.Dialer{Control: bench.UseCongestionControl(t.Congestion)}).Dial
	}
	if t.PlainDialer {
		dial = (&conn.Dialer{PlainTCP: true}).Dial
	}
	return func() (net.Conn, error) { return dial(t.Network, address) }
}

// A lossyNetwork drops 1% of the packets that arrive, one by one.
type lossyNetwork struct{ udp }

type udp = udplink.Network

func (n lossyNetwork) Open(addr netip.Addr) (softib.Port, error) {
	port, err := n.udp.Open(addr)
	if err != nil {
		return nil, err
	}
	return lossyPort{port.(softib.TimerPort)}, nil
}

type lossyPort struct{ softib.TimerPort }

func (p lossyPort) Receive(wait bool) ([]softib.Arrival, error) {
	arrivals, err := p.TimerPort.Receive(wait)
	return slices.DeleteFunc(arrivals, func(softib.Arrival) bool { return rand.IntN(100) == 0 }), err
}
