package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

func TestCommandsOnSharedMemory(t *testing.T) {
	server := start(t, strings.NewReader("hello"), "cat", "--listen", "127.0.0.1:0", "--shm-dir", os.TempDir())
	for line, want := range map[string]string{
		"paths -n shm --probe-timeout 1m": `shm/software`,
		"doctor --timeout 1m":             `(?s)\nok +shared memory: .*\nok +peer shm/software: round trip`,
	} {
		require.Regexp(t, want, start(t, nil, append(strings.Fields(line), server.address())...).exits(exitOK).stdout.String())
	}
	client := start(t, nil, "cat", "-v", "-n", "shm", "--shm-dir", os.TempDir(), server.address()).exits(exitOK)
	require.Equal(t, "hello", client.stdout.String())
	require.Contains(t, client.stderr.String(), " over shm/software ")

	l := conntest.Setup{Network: "shm", Address: "127.0.0.1:0"}.Listener(t)
	require.Contains(t, start(t, nil, "ping", "-c", "1", l.Addr().String()).exits(exitOK).stdout.String(), " over shm/software ")
	require.Regexp(t, `shm/software +shm .* up .* 127\.0\.0\.1`, start(t, nil, "devices", "-n", "shm").exits(exitOK).stdout.String())
}

func TestProxyOnSharedMemory(t *testing.T) {
	far := start(t, nil, "proxy", "-n", "shm", "--listen", "127.0.0.1:0", "--to-tcp", plainServer(t))
	require.NotEmpty(t, start(t, nil, "cat", "-n", "shm", far.address()).exits(exitOK).stdout.String())
}

func TestASharedDirectoryIsChecked(t *testing.T) {
	const missing = "/no/such/directory"
	require.Contains(t, start(t, nil, "cat", "--shm-dir", missing, "127.0.0.1:9").exits(exitUsage).stderr.String(), missing)
	require.Contains(t, start(t, nil, "devices", "--shm-dir", missing).exits(exitOK).stdout.String(), missing)
	require.Regexp(t, `\nnote +shared memory: .*`+missing, start(t, nil, "doctor", "--shm-dir", missing).exits(exitOK).stdout.String())
}

func TestASharedDirectoryChangesNoOtherProvider(t *testing.T) {
	flags := connFlags{network: "rdma", sharedDir: "/run/shared"}
	want := shm.New(shm.Config{Dir: "/run/shared"})
	require.Contains(t, flags.dialer().Providers, want)
	require.Contains(t, flags.listenConfig().Providers, want)
	for _, p := range flags.listenConfig().Providers {
		require.False(t, p.Network() == "roce" && p.Backend() == provider.Software, "software RoCE was not asked for")
	}
}
