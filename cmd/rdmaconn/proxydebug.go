package main

import (
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/net/netutil"

	"github.com/rdmaconn/rdmaconn/conn/debugpage"
)

const (
	debugPath = "/debug/rdmaconn"
	// These keep the page's clients from using up the descriptors of the proxy's.
	maxDebugClients = 16
	debugTimeout    = 30 * time.Second
)

// serveDebugPage serves the list of connections at address, until stop is called.
func serveDebugPage(cmd *cobra.Command, address string) (stop func(), err error) {
	l, err := new(net.ListenConfig).Listen(cmd.Context(), "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--debug-listen: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle(debugPath, debugpage.Handler())
	server := &http.Server{Handler: mux, ReadTimeout: debugTimeout, WriteTimeout: debugTimeout}
	go func() {
		_ = server.Serve(netutil.LimitListener(l, maxDebugClients)) // it returns when it is closed
	}()
	logf(cmd, "debug page at http://%v%s", l.Addr(), debugPath)
	return func() { server.Close() }, nil
}
