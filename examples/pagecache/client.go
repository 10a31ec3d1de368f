package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/rdmaconn/rdmaconn/transfer"
)

// getAttempts bounds how often a get starts again because its value was replaced or evicted.
const getAttempts = 3

// A client moves one value at a time, through a buffer that it registers once.
type client struct {
	server string
	http   http.Client
	pool   *transfer.Pool
}

func newClient(node *transfer.Node, server string) (*client, error) {
	// The extra byte shows that a value is too large.
	pool, err := node.Register(make([]byte, maxValueSize+1))
	if err != nil {
		return nil, err
	}
	return &client{server: server, http: http.Client{Timeout: 10 * time.Second}, pool: pool}, nil
}

// put stores all that r has. If its error matches transfer.ErrUnsettled, the value may yet be stored, when
// the lease expires.
func (c *client) put(ctx context.Context, key string, r io.Reader) error {
	size, err := io.ReadFull(r, c.pool.Bytes())
	if err != nil && err != io.EOF && err != io.ErrUnexpectedEOF {
		return err
	}
	ticket, lease, err := c.begin(ctx, fmt.Sprintf("/puts?key=%s&size=%d", url.QueryEscape(key), size))
	if err != nil {
		return err
	}
	err = c.pool.Write(ctx, ticket, transfer.Block{Len: size})
	ended := c.end(ctx, lease)
	switch {
	case err == nil && errors.Is(ended, errNoLease):
		return nil // the server had its notice when the lease expired, and stored the value then
	case err == nil:
		return ended
	case errors.Is(err, transfer.ErrUnsettled):
		return settle(err, ended)
	}
	return err
}

// settle returns the outcome of a Write that was unsettled. Its bytes might still have landed, so writing
// again with the same ticket was not safe. If the server has ended the lease, its answer is the outcome.
func settle(unsettled, ended error) error {
	switch {
	case ended == nil:
		return nil // all had arrived, and only the answer was lost
	case errors.Is(ended, errUnfinished):
		return fmt.Errorf("%w (%s)", ended, unsettled.Error())
	}
	return errors.Join(unsettled, ended)
}

// get writes the value of key to w.
func (c *client) get(ctx context.Context, key string, w io.Writer) error {
	for attempt := 1; ; attempt++ {
		ticket, lease, err := c.begin(ctx, "/gets?key="+url.QueryEscape(key))
		if err != nil {
			return err
		}
		// Once Read has returned, nothing more lands in the buffer, even with ErrUnsettled.
		err = c.pool.Read(ctx, ticket, transfer.Block{Len: ticket.Len()})
		_ = c.end(ctx, lease) // if this fails, the lease expires
		if err == nil {
			_, err = w.Write(c.pool.Bytes()[:ticket.Len()])
			return err
		}
		if !errors.Is(err, transfer.ErrRevoked) || attempt == getAttempts {
			return err
		}
	}
}

// begin asks for a lease, and returns its ticket and its path.
func (c *client) begin(ctx context.Context, path string) (ticket transfer.Ticket, lease string, err error) {
	header, err := c.call(ctx, http.MethodPost, path)
	if err != nil {
		return transfer.Ticket{}, "", err
	}
	ticket, err = transfer.ParseTicket(header.Get(ticketHeader))
	return ticket, header.Get("Location"), err
}

// end ends a lease, even if the transfer was cancelled.
func (c *client) end(ctx context.Context, lease string) error {
	_, err := c.call(context.WithoutCancel(ctx), http.MethodDelete, lease)
	return err
}

func (c *client) call(ctx context.Context, method, path string) (http.Header, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.server+path, nil)
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK || response.StatusCode == http.StatusCreated {
		return response.Header, nil
	}
	if known := statusErrors[response.StatusCode]; known != nil {
		return nil, known
	}
	text, _ := io.ReadAll(io.LimitReader(response.Body, 1<<10)) // the status says enough
	return nil, fmt.Errorf("%s: %q", response.Status, bytes.TrimSpace(text))
}
