package debugpage

import (
	"net"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A row describes one socket, in either format. All its strings have been through printable.
type row struct {
	ID        uint64           `json:"id"`
	Kind      conn.SocketKind  `json:"kind"`
	State     conn.SocketState `json:"state"`
	Error     string           `json:"error,omitempty"`
	Dialed    bool             `json:"dialed"`
	Local     string           `json:"local,omitempty"`
	Remote    string           `json:"remote,omitempty"`
	Providers []string         `json:"providers,omitempty"`
	Age       time.Duration    `json:"age_ns"`

	// Each of these is set only for its kinds, and none for a stuck socket.
	Connection *connection `json:"connection,omitempty"`
	Packets    *packets    `json:"packets,omitempty"`
	Queue      *queue      `json:"queue,omitempty"`
	Bindings   []binding   `json:"bindings,omitempty"`
}

// A connection is the part of a row that describes a stream or an endpoint.
type connection struct {
	Device        string        `json:"device,omitempty"`
	Path          string        `json:"path"`
	Unread        int64         `json:"unread_bytes"`
	Unacked       int64         `json:"unacked_bytes"`
	BytesSent     int64         `json:"sent_bytes"`
	BytesReceived int64         `json:"received_bytes"`
	WriteStalls   int64         `json:"write_stalls"`
	Window        int           `json:"window_bytes,omitempty"`
	Latency       time.Duration `json:"latency_ns,omitempty"`
	Upgraded      bool          `json:"upgraded"`
	Fallback      []string      `json:"fallback,omitempty"`
	Unapplied     []string      `json:"unapplied,omitempty"`
	Paths         []path        `json:"paths,omitempty"`
}

type path struct {
	Path    string         `json:"path"`
	State   conn.PathState `json:"state"`
	Error   string         `json:"error,omitempty"`
	Latency time.Duration  `json:"latency_ns,omitempty"`
}

type packets struct {
	Sent     int64 `json:"sent"`
	Received int64 `json:"received"`
	Peers    int   `json:"peers"`
}

type queue struct {
	Waiting int `json:"waiting"`
	Backlog int `json:"backlog"`
}

type binding struct {
	Provider string `json:"provider"`
	Addr     string `json:"addr"`
	Error    string `json:"error,omitempty"`
}

func newRow(s *conn.Socket, now time.Time) *row {
	r := &row{
		ID:     s.ID,
		Kind:   s.Kind,
		State:  s.State,
		Error:  errorText(s.Err),
		Dialed: s.Dialed,
		Local:  addrText(s.Local),
		Remote: addrText(s.Remote),
		Age:    now.Sub(s.Opened),
	}
	if s.State == conn.SocketStuck {
		return r
	}
	for _, p := range providersOf(s) {
		r.Providers = append(r.Providers, verbs.Name(p))
	}
	for _, b := range s.Bindings {
		r.Bindings = append(r.Bindings, binding{verbs.Name(b.Provider), printable(b.Addr.String()), errorText(b.Err)})
	}
	switch s.Kind {
	case conn.KindStream, conn.KindEndpoint:
		r.Connection = newConnection(s)
	case conn.KindPacket:
		r.Packets = &packets{s.PacketStats.Sent, s.PacketStats.Received, s.PacketStats.Peers}
	case conn.KindListener, conn.KindEndpointListener:
		r.Queue = &queue{s.Waiting, s.Backlog}
	}
	return r
}

func newConnection(s *conn.Socket) *connection {
	c := &connection{
		Device:  printable(s.Info.Path.Device),
		Path:    printable(s.Info.Path.String()),
		Unread:  s.Unread,
		Unacked: s.Unacked,
		// Only one of the two kinds of counter is in use.
		BytesSent:     s.Stats.BytesSent + s.EndpointStats.BytesSent,
		BytesReceived: s.Stats.BytesReceived + s.EndpointStats.BytesReceived,
		WriteStalls:   s.Stats.WriteStalls,
		Window:        s.Stats.Window,
		Latency:       s.Latency,
		Upgraded:      s.Info.Upgraded,
	}
	for _, a := range s.Fallback {
		c.Fallback = append(c.Fallback, printable(a.String()))
	}
	for _, sentence := range s.Info.Unapplied {
		c.Unapplied = append(c.Unapplied, printable(sentence))
	}
	for _, p := range s.Info.Paths {
		c.Paths = append(c.Paths, path{printable(p.Path.String()), p.State, errorText(p.Err), p.Latency})
	}
	return c
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return printable(err.Error())
}

func addrText(a net.Addr) string {
	if a == nil {
		return ""
	}
	return printable(a.String())
}

// maxText is the most bytes of one error or name that the page shows.
const maxText = 1000

// printable escapes, as Go does, whatever in s could end a line, command a terminal or
// reorder the text around it. JSON's own escapes would miss some of that.
func printable(s string) string {
	if len(s) > maxText {
		s = s[:maxText] + "..."
	}
	var b strings.Builder
	b.Grow(len(s))
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if r != utf8.RuneError && unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(s[:size]), `"`))
		}
		s = s[size:]
	}
	return b.String()
}
