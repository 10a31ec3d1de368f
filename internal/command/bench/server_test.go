package bench

import (
	"bytes"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A scriptedClient has said all that it will, and counts the answers.
type scriptedClient struct {
	net.Conn
	said     *bytes.Reader
	answered int
}

func (c *scriptedClient) Read(b []byte) (int, error)  { return c.said.Read(b) }
func (c *scriptedClient) SetDeadline(time.Time) error { return nil }

func (c *scriptedClient) Write(b []byte) (int, error) {
	c.answered += len(b)
	return len(b), nil
}

// Whatever a client says, the server ends with it, and says no more than it heard.
func FuzzServer(f *testing.F) {
	f.Add(request(kindPorts, 1))
	f.Add(append(request(kindEcho, 2), 0, 0, lastBlock, 0))
	f.Add(append(request(kindSink, MaxSize), lastBlock))
	f.Fuzz(func(t *testing.T, script []byte) {
		c := &scriptedClient{said: bytes.NewReader(script)}
		require.Error(t, new(Server).serveConn(c))
		require.LessOrEqual(t, c.answered, len(script))
	})
}
