package conntest

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync/atomic"

	"golang.org/x/net/dns/dnsmessage"
)

// A NameServer gives every name the same addresses, with no socket.
type NameServer struct {
	Addrs   []netip.Addr
	Queries atomic.Int64 // for IPv4 addresses
	// Ready, if not nil, holds back the answers until it is closed.
	Ready chan struct{}
}

// Resolver returns a resolver that asks s.
func (s *NameServer) Resolver() *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go s.serve(server)
		return client, nil
	}}
}

func (s *NameServer) serve(c net.Conn) {
	defer c.Close()
	var size uint16
	if binary.Read(c, binary.BigEndian, &size) != nil {
		return
	}
	var m dnsmessage.Message
	query := make([]byte, size)
	if _, err := io.ReadFull(c, query); err != nil || m.Unpack(query) != nil {
		return
	}
	q := m.Questions[0]
	if q.Type == dnsmessage.TypeA {
		s.Queries.Add(1)
	}
	if s.Ready != nil {
		<-s.Ready
	}
	m.Response, m.Authoritative = true, true
	for _, a := range s.Addrs {
		header := dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}
		if a.Is4() && q.Type == dnsmessage.TypeA {
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: a.As4()}})
		} else if a.Is6() && q.Type == dnsmessage.TypeAAAA {
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: a.As16()}})
		}
	}
	if answer, err := m.Pack(); err == nil {
		_, _ = c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
	}
}
