package conn_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"github.com/rdmaconn/rdmaconn/conn"
)

// The server exposes its text once on each device, however many clients come through that.
func ExampleOpenDomain() {
	ctx := context.Background()
	text := []byte("hello")
	configs := make(map[string]conn.EndpointConfig) // by device
	defer func() {
		for _, cfg := range configs {
			cfg.Domain.Close()
		}
	}()
	accept := func(req *conn.EndpointRequest) (*conn.Endpoint, error) {
		if cfg, ok := configs[req.Device]; ok {
			return req.Accept(ctx, cfg)
		}
		domain, err := conn.OpenDomain(ctx, req.Provider, req.Device)
		if err != nil {
			return nil, errors.Join(err, req.Reject(nil))
		}
		exposure, err := domain.Expose(text, conn.RemoteRead)
		if err != nil {
			return nil, errors.Join(err, req.Reject(nil), domain.Close())
		}
		remote, _ := binary.Append(nil, binary.BigEndian, exposure.Remote()) // a Remote has a fixed size
		configs[req.Device] = conn.EndpointConfig{Domain: domain, PrivateData: remote}
		return req.Accept(ctx, configs[req.Device])
	}

	var lc conn.ListenConfig
	l, err := lc.ListenEndpoint(ctx, "rdma", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	defer l.Close()
	const clients = 2
	fetched := make(chan string)
	for range clients {
		go func() {
			var d conn.Dialer
			ep, err := d.DialEndpoint(ctx, "rdma", l.Addr().String(), conn.EndpointConfig{})
			if err != nil {
				log.Panic(err)
			}
			result := fmt.Sprintln(fetchText(ctx, ep))
			ep.Close()
			fetched <- result
		}()

		req, err := l.Next(ctx)
		if err != nil {
			log.Panic(err)
		}
		ep, err := accept(req)
		if err != nil {
			log.Panic(err)
		}
		fmt.Print(<-fetched)
		ep.Close()
	}
	fmt.Println(len(configs), "exposure")
	// Output:
	// hello <nil>
	// hello <nil>
	// 1 exposure
}
