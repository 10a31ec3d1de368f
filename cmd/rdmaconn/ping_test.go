package main

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestPing(t *testing.T) {
	for _, network := range softwareNetworks() {
		l := conntest.Setup{Network: network, Address: conntest.Loopback().String() + ":0"}.Listener(t)
		args := []string{"ping", "-n", network, "-c", "3", "-i", "0", l.Addr().String()}
		require.Regexp(t, `(?s)`+network+`/software +connect +\d.*noticed within.*round trip 3: .*3 round trips: least `,
			start(t, nil, args...).exits(exitOK).stdout.String())
		conntest.RequireStream(t, conntest.Accept(t, l), nil)

		var report pingReport
		require.NoError(t, json.Unmarshal([]byte(start(t, nil, append(args, "--json")...).exits(exitOK).stdout.String()), &report))
		require.Equal(t, network+"/software", report.Provider)
		require.Equal(t, l.Addr().String(), report.Remote)
		require.Len(t, report.RoundTrips, 3)
		require.Equal(t, conn.StageConnect, report.Stages[len(report.Stages)-1].Stage)
	}
}

func TestPingSaysWhichStageFailed(t *testing.T) {
	l := conntest.Setup{Network: "iwarp", Address: "127.0.0.1:0"}.Listener(t)
	require.NoError(t, l.Close())
	var report pingReport
	in := start(t, nil, "ping", "-n", "iwarp", "--json", l.Addr().String()).exits(exitFailure)
	require.NoError(t, json.Unmarshal([]byte(in.stdout.String()), &report))
	require.Contains(t, report.Error, "nothing is listening")
	last := report.Stages[len(report.Stages)-1]
	require.Equal(t, conn.StageConnect, last.Stage)
	require.Contains(t, last.Error, "connection refused")
}
