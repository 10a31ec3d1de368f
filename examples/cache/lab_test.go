//go:build lab

package main

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
)

func TestLabCache(t *testing.T) {
	if !lab.InGuest(t, 1, lab.Unprivileged(8<<20)) {
		return
	}
	for _, rail := range []lab.Rail{lab.RXE1, lab.SIW} {
		t.Run(rail.Device(), func(t *testing.T) {
			// Two registrations of this table would not fit the limit on locked memory.
			address := startServer(t, conn.ListenConfig{Backend: provider.Adapter}, rail.Network(), lab.Guest(t, 1).Addr(rail), 1024)
			checkCache(t.Context(), t, conn.Dialer{Backend: provider.Adapter}, rail.Network(), address)
		})
	}
}
