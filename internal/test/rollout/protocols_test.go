//go:build lab

package rollout

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/textproto"
	"strings"
	"sync"
)

// A protocol carries a text to the server, and a reply in JSON back.
type protocol interface {
	// serve serves l until stop is called, which waits for the requests in progress.
	serve(l net.Listener, answer answerFunc) (stop func() error)
	open(c net.Conn) (session, error)
	// curlArgs has curl send text, and print the reply.
	curlArgs(text string) []string
}

type answerFunc func(c net.Conn, text string) reply

// A session is a client's end of one connection.
type session interface {
	send(text string) ([]byte, error)
	Close() error
}

var protocols = map[string]protocol{
	"http":  web{scheme: "http"},
	"https": web{scheme: "https"},
	"smtp":  mail{},
}

// web is HTTP/1.1, with or without TLS.
type web struct{ scheme string }

func (w web) url() string { return fmt.Sprintf("%s://%v/", w.scheme, service) }

type connKey struct{}

func (w web) serve(l net.Listener, answer answerFunc) (stop func() error) {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /", func(out http.ResponseWriter, request *http.Request) {
		text, err := io.ReadAll(request.Body)
		if err != nil {
			http.Error(out, err.Error(), http.StatusBadRequest)
			return
		}
		r := answer(request.Context().Value(connKey{}).(net.Conn), string(text))
		if r.Draining {
			out.Header().Set("Connection", "close")
		}
		_ = json.NewEncoder(out).Encode(r) // the client reports a failure
	})
	server := &httptest.Server{Listener: l, Config: &http.Server{
		Handler:  mux,
		ErrorLog: log.New(io.Discard, "", 0), // each health check is a failed TLS handshake
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			if secure, ok := c.(*tls.Conn); ok {
				c = secure.NetConn()
			}
			return context.WithValue(ctx, connKey{}, c)
		},
	}}
	if w.scheme == "https" {
		server.StartTLS()
	} else {
		server.Start()
	}
	return func() error { return server.Config.Shutdown(context.Background()) }
}

// open uses an http.ClientConn, since a Transport would hide a broken connection by dialing another.
func (w web) open(c net.Conn) (session, error) {
	transport := &http.Transport{
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return c, nil },
		TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
	}
	client, err := transport.NewClientConn(context.Background(), w.scheme, service.String())
	return webSession{client, w.url()}, err
}

func (w web) curlArgs(text string) []string {
	return []string{"--fail", "--insecure", "--data", text, w.url()}
}

type webSession struct {
	*http.ClientConn
	url string
}

func (s webSession) send(text string) ([]byte, error) {
	request, err := http.NewRequest(http.MethodPost, s.url, strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	response, err := s.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, errors.New(response.Status)
	}
	return io.ReadAll(response.Body)
}

// mail is as much of SMTP as curl needs to send a NOOP. The server speaks first.
type mail struct{}

func (m mail) serve(l net.Listener, answer answerFunc) (stop func() error) {
	var running sync.WaitGroup
	running.Go(func() {
		for {
			c, err := l.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			check(err)
			running.Go(func() { m.serveConn(c, answer) })
		}
	})
	return func() error {
		defer running.Wait()
		return l.Close()
	}
}

// serveConn ignores errors in writing, since the next read fails too.
func (mail) serveConn(c net.Conn, answer answerFunc) {
	defer c.Close()
	lines := textproto.NewConn(c)
	_ = lines.PrintfLine("220 ready")
	for {
		line, err := lines.ReadLine()
		if err != nil {
			return
		}
		switch command, text, _ := strings.Cut(line, " "); command {
		case "EHLO":
			_ = lines.PrintfLine("250 hello")
		case "NOOP":
			_ = lines.PrintfLine("250 %s", must(json.Marshal(answer(c, text))))
		case "QUIT":
			_ = lines.PrintfLine("221 goodbye")
			return
		default:
			_ = lines.PrintfLine("500 unknown command")
		}
	}
}

func (mail) open(c net.Conn) (session, error) {
	lines := textproto.NewConn(c)
	_, _, err := lines.ReadCodeLine(220)
	return mailSession{lines}, err
}

func (mail) curlArgs(text string) []string {
	return []string{"--request", "NOOP " + text, fmt.Sprintf("smtp://%v/client", service)}
}

type mailSession struct{ *textproto.Conn }

func (s mailSession) send(text string) ([]byte, error) {
	if err := s.PrintfLine("NOOP %s", text); err != nil {
		return nil, err
	}
	_, message, err := s.ReadCodeLine(250)
	return []byte(message), err
}

// A reply is what a server knows of a request and of its connection.
type reply struct {
	Text   string
	Server int
	// Network is what carries the connection: see networkOf.
	Network string
	// Received counts the bytes that the server has read from the connection.
	Received int64
	// Draining asks the client to send nothing more on the connection.
	Draining bool
}

// parseReply checks that data is the reply to text. curl prints SMTP's code before it.
func parseReply(data []byte, text string) (reply, error) {
	var r reply
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("250 ")), &r); err != nil {
		return r, fmt.Errorf("the reply %.80q: %w", data, err)
	}
	if r.Text != text {
		return r, fmt.Errorf("the reply is to %.40q, and the request was %.40q", r.Text, text)
	}
	return r, nil
}
