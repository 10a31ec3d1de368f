package simtest

import (
	"cmp"
	"io"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// An Activity keeps one end of a connection in some state until a call fails.
// timeout is the connection's failure timeout.
type Activity func(c *conn.Conn, timeout time.Duration) error

// A Load is an activity for a connection's dialing end, and one for its accepting end.
type Load [2]Activity

// Loads holds the loads under which failures are tested, by name.
var Loads = map[string]Load{
	"idle":           {ReadForever, ReadForever},
	"upload":         {WriteForever, ReadForever},
	"download":       {ReadForever, WriteForever},
	"both ways":      {ReadAndWrite, ReadAndWrite},
	"requests":       {sendRequests, echo},
	"trickle":        {trickle, ReadForever},
	"stalled writes": {WriteForever, WriteForever},
}

// ReadForever discards all that arrives.
func ReadForever(c *conn.Conn, _ time.Duration) error {
	_, err := io.Copy(io.Discard, c)
	return cmp.Or(err, io.EOF)
}

func echo(c *conn.Conn, _ time.Duration) error {
	_, err := io.Copy(c, c)
	return cmp.Or(err, io.EOF)
}

// WriteForever writes as fast as it can.
func WriteForever(c *conn.Conn, _ time.Duration) error {
	b := make([]byte, 16<<10)
	for {
		if _, err := c.Write(b); err != nil {
			return err
		}
	}
}

// ReadAndWrite runs ReadForever and WriteForever at the same time.
func ReadAndWrite(c *conn.Conn, timeout time.Duration) error {
	read := make(chan error)
	go func() { read <- ReadForever(c, timeout) }()
	return cmp.Or(WriteForever(c, timeout), <-read)
}

func sendRequests(c *conn.Conn, _ time.Duration) error {
	b := make([]byte, 8)
	for {
		if _, err := c.Write(b); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, b); err != nil {
			return err
		}
	}
}

// trickle writes a byte just before each keepalive is due, which postpones the
// keepalive.
func trickle(c *conn.Conn, timeout time.Duration) error {
	for {
		_ = c.SetReadDeadline(time.Now().Add(timeout / 5))
		if _, err := c.Read(make([]byte, 1)); !os.IsTimeout(err) {
			return err
		}
		if _, err := c.Write([]byte{1}); err != nil {
			return err
		}
	}
}
