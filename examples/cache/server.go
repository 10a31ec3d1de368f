package main

import (
	"context"
	"encoding/binary"
	"errors"
	"log"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
)

const maxClients = 4096

type server struct {
	table []byte

	mu sync.Mutex // for writing to the table, and for shares
	// shares lets all clients of a device use one registration of the table.
	shares map[device]share
}

type device struct {
	provider provider.Provider
	addr     netip.Addr
}

type share struct {
	domain    *conn.Domain
	directory []byte
}

// serve serves l's clients until ctx ends, and closes l.
func serve(ctx context.Context, l *conn.EndpointListener, slots int) {
	s := &server{table: make([]byte, slots*slotLen), shares: make(map[device]share)}
	var clients errgroup.Group
	clients.SetLimit(maxClients)
	for {
		req, err := l.Next(ctx)
		if err != nil {
			break
		}
		started := clients.TryGo(func() error {
			if err := s.serveClient(ctx, req); !errors.Is(err, conn.ErrDisconnected) && ctx.Err() == nil {
				log.Print("cache: ", err)
			}
			return nil
		})
		if !started {
			_ = req.Reject(nil) // the client is told, if it is still there
		}
	}
	l.Close()
	_ = clients.Wait() // they return no error
	for _, share := range s.shares {
		share.domain.Close()
	}
}

func (s *server) accept(ctx context.Context, req *conn.EndpointRequest) (*conn.Endpoint, error) {
	at := device{req.Provider, req.LocalAddr.(*net.TCPAddr).AddrPort().Addr()}
	s.mu.Lock()
	known := s.shares[at]
	s.mu.Unlock()
	cfg := conn.EndpointConfig{ReceiveDepth: 1, ReceiveSize: slotLen, Domain: known.domain, PrivateData: known.directory}
	if known.domain == nil {
		cfg.Prepare = func(ep *conn.Endpoint) ([]byte, error) { return s.expose(ep, at) }
	}
	ep, err := req.Accept(ctx, cfg)
	if errors.Is(err, conn.ErrForeignDomain) { // the device has been replaced
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.shares[at].domain == known.domain {
			delete(s.shares, at)
			known.domain.Close()
		}
	}
	return ep, err
}

// expose exposes the table to ep's peer and, if ep is its device's first, to all
// that come later.
func (s *server) expose(ep *conn.Endpoint, at device) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, overtaken := s.shares[at]; overtaken {
		return s.describe(ep.Expose(s.table, conn.RemoteRead))
	}
	domain, err := ep.ShareDomain()
	if err != nil {
		return nil, err
	}
	directory, err := s.describe(domain.Expose(s.table, conn.RemoteRead))
	if err != nil {
		return nil, errors.Join(err, domain.Close())
	}
	s.shares[at] = share{domain, directory}
	return directory, nil
}

func (s *server) describe(x *conn.Exposure, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return binary.Append(nil, be, directory{x.Remote(), uint32(len(s.table) / slotLen)})
}

// serveClient takes a client's puts. Gets are RDMA Reads, so it never sees them.
func (s *server) serveClient(ctx context.Context, req *conn.EndpointRequest) error {
	ep, err := s.accept(ctx, req)
	if err != nil {
		return err
	}
	defer ep.Close()
	for record := make([]byte, slotLen); ; {
		n, err := ep.Receive(ctx, record)
		if err != nil {
			return err
		}
		key, _, _ := decodeRecord(record[:n])
		if key == "" {
			return errors.New(req.RemoteAddr.String() + " sent no record")
		}
		s.mu.Lock()
		copy(s.table[offsetOf(key, len(s.table)/slotLen):], record[:n])
		s.mu.Unlock()
		if err := ep.Send(ctx); err != nil {
			return err
		}
	}
}
