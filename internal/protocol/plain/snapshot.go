package plain

import "github.com/rdmaconn/rdmaconn/internal/protocol/stream"

// Snapshot returns the connection's state. It sends nothing.
func (c *Conn) Snapshot() stream.Snapshot { return stream.Snapshot{} }
