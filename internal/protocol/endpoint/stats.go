package endpoint

// Stats count the work that has succeeded. conn.EndpointStats explains the fields.
type Stats struct {
	Sends, Receives, Writes, Reads int64
	BytesSent, BytesReceived       int64
}

// Stats returns the endpoint's counters.
func (e *Endpoint) Stats() Stats {
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.stats
}

func (s *Stats) count(c *Completion) {
	n := int64(c.Len)
	switch c.Op {
	case OpSend:
		s.Sends++
		s.BytesSent += n
	case OpWrite:
		s.Writes++
		s.BytesSent += n
	case OpReceive:
		s.Receives++
		s.BytesReceived += n
	case OpRead:
		s.Reads++
		s.BytesReceived += n
	}
}
