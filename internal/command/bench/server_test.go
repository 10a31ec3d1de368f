package bench

import (
	"bytes"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A scriptedClient supplies fixed input, and counts the bytes that the server writes.
type scriptedClient struct {
	net.Conn
	input   *bytes.Reader
	written int
}

func (c *scriptedClient) Read(b []byte) (int, error)  { return c.input.Read(b) }
func (c *scriptedClient) SetDeadline(time.Time) error { return nil }

func (c *scriptedClient) Write(b []byte) (int, error) {
	c.written += len(b)
	return len(b), nil
}

// For any input, the server returns when the input ends, and writes no more than it read.
func FuzzServer(f *testing.F) {
	f.Add(request(kindPorts, 1))
	f.Add(append(request(kindEcho, 2), 0, 0, lastBlock, 0))
	f.Add(append(request(kindSink, MaxSize), lastBlock))
	f.Add(append(request(kindTime, 1), request(kindLease, 1)...))
	f.Fuzz(func(t *testing.T, script []byte) {
		c := &scriptedClient{input: bytes.NewReader(script)}
		require.Error(t, new(Server).serveConn(c))
		require.LessOrEqual(t, c.written, len(script))
	})
}
