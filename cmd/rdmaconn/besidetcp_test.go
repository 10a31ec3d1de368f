package main

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// plainServer returns the address of a server that speaks first, and knows no RDMA.
func plainServer(t *testing.T) string {
	l, err := net.Listen("tcp", conntest.Loopback().String()+":0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				_, _ = io.WriteString(c, "220 ready for mail from anyone\r\n") // the tests check what arrives
				_, _ = io.Copy(io.Discard, c)
			}()
		}
	}()
	return l.Addr().String()
}

func TestCatDialsAPlainServer(t *testing.T) {
	t.Parallel()
	address := plainServer(t)
	start(t, nil, "cat", "-n", "iwarp", address).exits(exitFailure)
	client := start(t, nil, "cat", "-n", "iwarp4", "--plain-tcp", address).exits(exitOK)
	require.Equal(t, "220 ready for mail from anyone\r\n", client.stdout.String())
	require.Regexp(t, `^plain: iwarp/software .+\n$`, client.stderr.String())
}

func TestCatGreetsASilentPlainClient(t *testing.T) {
	t.Parallel()
	server := start(t, strings.NewReader("hello"),
		"cat", "--listen", "127.0.0.1:0", "--plain-tcp", "--plain-tcp-wait", "11ms")
	client, err := net.Dial("tcp", server.address())
	require.NoError(t, err)
	require.NoError(t, client.SetDeadline(time.Now().Add(time.Minute)))
	conntest.RequireStream(t, client, []byte("hello"))
	require.NoError(t, client.Close())
	require.Regexp(t, `\nplain: .*within PlainTCPWait`, server.exits(exitOK).stderr.String())
}

func TestPingAPlainServer(t *testing.T) {
	t.Parallel()
	args := []string{"ping", "-n", "iwarp", "--plain-tcp", plainServer(t)}
	require.Regexp(t, `(?s) over tcp/kernel .*\nplain: iwarp/software .*\nno round trips: `,
		start(t, nil, args...).exits(exitOK).stdout.String())

	var report pingReport
	out := start(t, nil, append(args, "--json")...).exits(exitOK).stdout.String()
	require.NoError(t, json.Unmarshal([]byte(out), &report))
	require.Equal(t, kindPlain, report.Kind)
	require.Contains(t, report.Why, "iwarp/software")
	require.Empty(t, report.RoundTrips)
}

func TestBenchOverAPlainConnection(t *testing.T) {
	t.Parallel()
	// The port on which bench serves its TCP baseline is a plain server.
	server := start(t, nil, "bench", "--listen", "127.0.0.1:0", "--plain-tcp")
	c, err := net.Dial("tcp", server.address())
	require.NoError(t, err)
	defer c.Close()
	ports, err := bench.AskPorts(c)
	require.NoError(t, err)
	args := []string{"bench", "-n", "iwarp", "--plain-tcp", "--rounds", "1", "-t", "1ms", "-s", "64", withPort(c.RemoteAddr(), ports.TCP)}

	var report benchReport
	out := start(t, nil, append(args, "--json")...).exits(exitOK).stdout.String()
	require.NoError(t, json.Unmarshal([]byte(out), &report))
	require.Equal(t, kindPlain, report.Kind)
	require.Equal(t, "tcp", report.Comparisons[0].Results[0].Name)
	require.Equal(t, "tcp/kernel", report.Comparisons[0].Results[1].Name)
	start(t, nil, append(args, "--mode", "read")...).exits(exitFailure).waitForStderr("--mode read needs RDMA")
}

func TestProxyReportsTheFirstPlainConnection(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	proxy := start(t, nil, "proxy", "--plain-tcp", "--listen", "127.0.0.1:0", "--to-tcp", server.Listener.Addr().String())
	for range 2 {
		client := start(t, strings.NewReader("GET / HTTP/1.0\r\n\r\n"), "cat", "-n", "iwarp", proxy.address()).exits(exitOK)
		assert.Contains(t, client.stdout.String(), "404")
		assert.Empty(t, client.stderr.String())

		plain, err := net.Dial("tcp", proxy.address())
		require.NoError(t, err)
		_, err = io.WriteString(plain, "GET / HTTP/1.0\r\n\r\n")
		require.NoError(t, err)
		reply, err := io.ReadAll(plain)
		require.NoError(t, err)
		assert.Contains(t, string(reply), "404")
		require.NoError(t, plain.Close())
	}
	require.Equal(t, 1, strings.Count(proxy.stderr.String(), "first connection that is plain: "), proxy.stderr.String())
}

// An upgrade that succeeds needs an adapter, and so is among the lab's tests.
func TestPingSaysWhyAStreamWasNotUpgraded(t *testing.T) {
	t.Parallel()
	l := conntest.Setup{Network: "iwarp", Address: "127.0.0.1:0"}.Listener(t)
	var report pingReport
	out := start(t, nil, "ping", "-c", "1", "--upgrade", "--json", l.Addr().String()).exits(exitOK).stdout.String()
	require.NoError(t, json.Unmarshal([]byte(out), &report))
	require.Equal(t, kindNotUpgraded, report.Kind)
	require.NotEmpty(t, report.Why)
	require.Len(t, report.RoundTrips, 1)
}
