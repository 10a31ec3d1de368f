package main

import (
	"encoding/json"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/doctor"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestDoctorTimesEachProvider(t *testing.T) {
	l := conntest.Setup{
		Network: "rdma", Address: conntest.Loopback().String() + ":0", Listen: conn.ListenConfig{SoftwareRoCE: true},
	}.Listener(t)
	out := start(t, nil, "doctor", "--timeout", "1m", l.Addr().String()).exits(exitOK).stdout.String()
	for _, network := range softwareNetworks() {
		require.Regexp(t, `\nok +peer `+network+`/software: round trip \d`, out)
	}
	require.NoError(t, l.SetDeadline(time.Now().Add(10*time.Millisecond)))
	_, err := l.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded, "the application saw a probe")
}

func TestDoctorFailsIfNothingReachesThePeer(t *testing.T) {
	in := start(t, nil, "doctor", "--json", "--timeout", "100ms", conntest.Loopback().String()+":9").exits(exitFailure)
	var report doctorReport
	require.NoError(t, json.Unmarshal([]byte(in.stdout.String()), &report))
	require.Equal(t, doctor.Failure, report.Findings[len(report.Findings)-1].Status)
	for _, f := range report.Findings {
		require.Equal(t, f.Status == doctor.OK, f.Remedy == "", "%+v", f)
	}
}
