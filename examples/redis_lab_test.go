//go:build lab

package examples

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// The example does not retry, so it exits if its pool hands out a connection that the
// server has closed.
func TestLabRedisClosesIdleConnections(t *testing.T) {
	const idle = 20
	dir, port := lab.Dir(t), lab.Port(t)
	program, rdmaconn := filepath.Join(dir, "redis"), lab.Build(t, "../cmd/rdmaconn")
	lab.Host.Run(t, "go build -C redis -o %s .", program)

	// Debian's redis-server is a link to this file of redis-tools, and a service besides.
	lab.Host.Run(t, "ln -s /usr/bin/redis-check-rdb %s/redis-server", dir)
	lab.Host.Start(t, "%[1]s/redis-server --dir %[1]s --save '' --bind 127.0.0.1 --port %d", dir, port).
		WaitFor("Ready to accept connections")
	proxy := lab.Host.Start(t, "%s proxy --listen 127.0.0.1:0 --to-tcp 127.0.0.1:%d --debug-listen 127.0.0.1:0", rdmaconn, port)
	page := proxy.WaitFor(`debug page at (\S+)`)[1]
	client := lab.Host.Start(t, "%s -network iwarp -idle %d %s", program, idle, proxy.WaitFor(`listening on (\S+)`)[1])

	visits := 0
	visit := func() {
		for range 2 * idle {
			visits++
			client.Send("INCR visits")
			client.WaitFor(fmt.Sprintf(`^"%d"$`, visits))
		}
	}
	visit()
	awaitStreams(t, page, "open", func(n int) bool { return n >= idle })

	lab.Host.Run(t, "redis-cli -p %d CONFIG SET timeout 1", port)
	// The proxy has passed on the end of every connection, and the pool still holds them.
	awaitStreams(t, page, "open", func(n int) bool { return n == 0 })
	awaitStreams(t, page, "write-closed", func(n int) bool { return n >= idle })
	lab.Host.Run(t, "redis-cli -p %d CONFIG SET timeout 0", port)

	visit()
	client.CloseInput()
	client.Wait()
	require.NotContains(t, proxy.Output(), "client 127.", "the proxy saw a connection fail")
}

// awaitStreams waits until the debug page shows a number of streams in state that is wanted.
func awaitStreams(t *testing.T, page, state string, wanted func(int) bool) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		response, err := http.Get(page + "?format=json&kind=stream&provider=iwarp&state=" + state)
		require.NoError(t, err)
		defer response.Body.Close()
		var list struct{ Matching int }
		require.NoError(t, json.NewDecoder(response.Body).Decode(&list))
		require.True(t, wanted(list.Matching), "%d streams are %s", list.Matching, state)
	}, lab.Patience, 20*time.Millisecond)
}
