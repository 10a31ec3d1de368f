package debugpage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

func addr(s string) net.Addr { return net.TCPAddrFromAddrPort(netip.MustParseAddrPort(s)) }

// samples returns a socket of each sort, all a minute old.
func samples() []conn.Socket {
	adapter, software := roce.Adapters(), iwarp.Software(iwarp.Config{})
	service, direct := netip.MustParseAddrPort("10.96.0.1:80"), netip.MustParseAddrPort("10.1.0.2:7471")
	onAdapter := provider.Path{Provider: adapter, Device: "mlx5_0", Local: netip.MustParseAddr("10.1.0.1"), Remote: direct}
	sockets := []conn.Socket{
		{
			Kind: conn.KindListener, State: conn.SocketListening, Local: addr("[::]:7471"), Waiting: 2, Backlog: 1024,
			Bindings: []conn.Attempt{{Provider: adapter, Addr: direct, Err: errors.New("in use")}, {Provider: software, Addr: direct}},
		},
		{
			Kind: conn.KindStream, State: conn.SocketOpen, Dialed: true, Local: addr("10.0.0.1:5000"), Remote: addr("10.96.0.1:80"),
			Info: conn.Info{Path: onAdapter, Upgraded: true}, Unread: 1, Unacked: 2,
			Stats: conn.Stats{BytesSent: 3, BytesReceived: 4, WriteStalls: 5, Window: 6},
		},
		{
			Kind: conn.KindStream, State: conn.SocketPeerClosed, Local: addr("[fe80::1%eth0]:5001"), Remote: addr("10.96.0.1:80"),
			Info:     conn.Info{Path: provider.Path{Provider: plain.Provider{}, Remote: service}, Unapplied: []string{"Upgrade: no offer"}},
			Fallback: []conn.Attempt{{Provider: software, Addr: service, Err: errors.New("it speaks HTTP")}},
			Latency:  1500 * time.Microsecond,
		},
		{
			Kind: conn.KindEndpoint, State: conn.SocketFailed, Err: errors.New("peer lost"), Local: addr("10.1.0.1:5002"), Remote: addr("10.1.0.2:7471"),
			Info: conn.Info{Path: onAdapter}, EndpointStats: conn.EndpointStats{BytesSent: 7, BytesReceived: 8},
		},
		{Kind: conn.KindPacket, State: conn.SocketOpen, Local: addr("10.1.0.1:53"), PacketStats: conn.PacketStats{Sent: 9, Received: 10, Peers: 1}},
		{Kind: conn.KindStream, State: conn.SocketStuck, Local: addr("10.1.0.1:5003"), Remote: addr("10.1.0.3:7471")},
	}
	for i := range sockets {
		sockets[i].ID, sockets[i].Opened = uint64(i+1), time.Now().Add(-time.Minute)
	}
	return sockets
}

func get(sockets iter.Seq[conn.Socket], query string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
	r.URL.RawQuery = query
	handler{sockets}.ServeHTTP(w, r)
	return w
}

func ids(t *testing.T, sockets iter.Seq[conn.Socket], query string) (shown []uint64, p page) {
	w := get(sockets, "format=json&"+query)
	require.NoError(t, json.Unmarshal(w.Body.Bytes(), &p), w.Body)
	require.NotNil(t, p.Sockets, "jq cannot iterate over null")
	for _, r := range p.Sockets {
		shown = append(shown, r.ID)
	}
	return shown, p
}

func TestText(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		require.Equal(t, `ID  KIND      STATE        PROVIDER        DEVICE  LOCAL                REMOTE         AGE   UNREAD  UNACKED  SENT  RECEIVED  LATENCY  NOTES
1   listener  listening    iwarp/software  -       [::]:7471            -              1m0s  -       -        -     -         -        2 of 1024 waiting
2   stream    open         roce/adapter    mlx5_0  10.0.0.1:5000        10.96.0.1:80   1m0s  1       2        3     4         -        upgraded to roce/adapter mlx5_0 10.1.0.1 -> 10.1.0.2:7471
3   stream    peer-closed  tcp/kernel      -       [fe80::1%eth0]:5001  10.96.0.1:80   1m0s  0       0        0     0         1.5ms    not iwarp/software 10.96.0.1:80: it speaks HTTP; Upgrade: no offer
4   endpoint  failed       roce/adapter    mlx5_0  10.1.0.1:5002        10.1.0.2:7471  1m0s  0       0        7     8         -        peer lost
5   packet    open         -               -       10.1.0.1:53          -              1m0s  -       -        -     -         -        messages sent 9, received 10, peers 1
6   stream    stuck        -               -       10.1.0.1:5003        10.1.0.3:7471  1m0s  -       -        -     -         -        -
# 6 shown, 6 matching, 6 in all
`, get(slices.Values(samples()), "").Body.String())
	})
}

// Scripts depend on these names.
func TestJSON(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sockets := samples()
		s := &sockets[1]
		s.Latency, s.Fallback, s.Info.Unapplied = 7, sockets[2].Fallback, []string{"why"}
		s.Info.Paths = []conn.PathInfo{{Path: sockets[2].Info.Path, State: conn.PathDown, Err: io.EOF, Latency: 8}}
		sockets[4].Err = io.EOF
		require.JSONEq(t, `{"total": 3, "matching": 3, "sockets": [
			{"id": 1, "kind": "listener", "state": "listening", "dialed": false, "local": "[::]:7471", "age_ns": 6e10,
				"providers": ["iwarp/software"], "queue": {"waiting": 2, "backlog": 1024}, "bindings": [
				{"provider": "roce/adapter", "addr": "10.1.0.2:7471", "error": "in use"},
				{"provider": "iwarp/software", "addr": "10.1.0.2:7471"}]},
			{"id": 2, "kind": "stream", "state": "open", "dialed": true, "local": "10.0.0.1:5000", "remote": "10.96.0.1:80",
				"age_ns": 6e10, "providers": ["roce/adapter"], "connection": {
				"device": "mlx5_0", "path": "roce/adapter mlx5_0 10.1.0.1 -> 10.1.0.2:7471", "upgraded": true,
				"unread_bytes": 1, "unacked_bytes": 2, "sent_bytes": 3, "received_bytes": 4, "write_stalls": 5,
				"window_bytes": 6, "latency_ns": 7, "unapplied": ["why"],
				"fallback": ["iwarp/software 10.96.0.1:80: it speaks HTTP"],
				"paths": [{"path": "tcp/kernel -> 10.96.0.1:80", "state": "down", "error": "EOF", "latency_ns": 8}]}},
			{"id": 5, "kind": "packet", "state": "open", "error": "EOF", "dialed": false, "local": "10.1.0.1:53", "age_ns": 6e10,
				"packets": {"sent": 9, "received": 10, "peers": 1}}]}`,
			get(slices.Values([]conn.Socket{sockets[0], *s, sockets[4]}), "format=json").Body.String())
	})
}

func TestFilters(t *testing.T) {
	for query, want := range map[string][]uint64{
		"kind=stream":              {2, 3, 6},
		"kind=stream&state=open":   {2},
		"provider=tcp":             {3},
		"provider=adapter":         {2, 4},
		"provider=iwarp/software":  {1},
		"provider=iwarp/adapter":   nil,
		"provider=shm":             nil,
		"addr=10.96.0.1":           {2, 3},
		"addr=::ffff:10.96.0.1":    {2, 3},
		"addr=10.1.0.2":            {2, 4}, // an upgraded stream has this on its path
		"addr=10.1.0.2:80":         nil,
		"addr=10.1.0.3:7471":       {6},
		"addr=10.0.0.0/16":         {2},
		"addr=fe80::1":             {3},
		"addr=:7471":               {1, 2, 4, 6},
		"after=2&limit=2":          {3, 4},
		"limit=0":                  nil,
		"limit=100000&state=stuck": {6},
	} {
		got, _ := ids(t, slices.Values(samples()), query)
		require.Equal(t, want, got, query)
	}
}

func TestBadRequestsAreExplained(t *testing.T) {
	for query, want := range map[string]string{
		"state=closed":            "state=closed: want one of [open write-closed",
		"kind=":                   "want one of [stream",
		"format=xml":              "want one of [text json]",
		"provider=roce/":          "both with a slash",
		"addr=storage":            "want a form such as",
		"addr=:0":                 "want a form such as",
		"limit=-1":                "from 0 to 100000",
		"limit=100001":            "from 0 to 100000",
		"after=x":                 "the ID of a socket",
		"kind=stream&kind=packet": "more than once",
		"%1b%5b2J=1":              `\x1b[2J=1: the parameters are`,
		"%zz":                     "invalid URL escape",
	} {
		w := get(nil, query)
		require.Equal(t, http.StatusBadRequest, w.Code, query)
		require.Contains(t, w.Body.String(), want)
	}
	w := httptest.NewRecorder()
	Handler().ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", nil))
	require.Equal(t, http.StatusMethodNotAllowed, w.Code)
}

// many lists n sockets. The first comes last, as one that is slow to read does.
func many(n int) iter.Seq[conn.Socket] {
	s := samples()[1]
	return func(yield func(conn.Socket) bool) {
		for i := range n {
			s.ID = uint64((i+1)%n + 1)
			if !yield(s) {
				return
			}
		}
	}
}

func TestAHugeListIsCutShort(t *testing.T) {
	shown, p := ids(t, many(100_000), "limit=3")
	require.Equal(t, []uint64{1, 2, 3}, shown)
	require.Equal(t, 100_000, p.Matching)
	require.Contains(t, get(many(1500), "after=7").Body.String(), "\n# 1000 shown, 1493 matching, 1500 in all; for the next, set after=1007\n")
}

func TestListingEndsWhenTheClientLeaves(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	endless := func(yield func(conn.Socket) bool) {
		for yield(conn.Socket{}) {
			cancel()
		}
	}
	w := httptest.NewRecorder()
	handler{endless}.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	require.Equal(t, http.StatusServiceUnavailable, w.Code)
}

// Whatever a peer, a device or the client says stays printable text on its own line.
func FuzzTextStaysText(f *testing.F) {
	f.Add("<script>alert(1)</script>\r\n2\tstream\x1b[2J\x7f\u009b\u202e\u2028\xff\v\f\x00\"")
	f.Add(strings.Repeat("é", maxText))
	f.Add("addr=[::1]:1&provider=tcp")
	f.Fuzz(func(t *testing.T, text string) {
		s, err := samples()[1], errors.New(text)
		s.Err, s.Local, s.Remote = err, &net.UnixAddr{Name: text}, &net.UnixAddr{Name: text}
		s.Info.Path.Device, s.Info.Unapplied = text, []string{text}
		s.Info.Paths = []conn.PathInfo{{Path: s.Info.Path, Err: err}}
		s.Fallback = []conn.Attempt{{Provider: plain.Provider{}, Addr: netip.AddrPortFrom(netip.IPv6Loopback().WithZone(text), 1), Err: err}}
		s.Bindings = s.Fallback
		check := func(query string) (lines []string, contentType string) {
			w := get(slices.Values([]conn.Socket{s}), query)
			require.Equal(t, "nosniff", w.Header().Get("X-Content-Type-Options"))
			require.True(t, utf8.Valid(w.Body.Bytes()))
			require.Less(t, w.Body.Len(), 200*maxText)
			for _, r := range w.Body.String() {
				require.True(t, r == '\n' || unicode.IsPrint(r), "%q", r)
			}
			return slices.Collect(strings.Lines(w.Body.String())), w.Header().Get("Content-Type")
		}
		lines, contentType := check("")
		require.Equal(t, "text/plain; charset=utf-8", contentType)
		require.Len(t, lines, 3)
		require.Regexp(t, `^\dm\d+s$`, strings.Fields(lines[1])[7], "the columns have moved")
		lines, contentType = check("format=json")
		require.Equal(t, "application/json", contentType)
		require.Len(t, lines, 1)
		check(text)
		check("addr=" + url.QueryEscape(text))
	})
}

func TestServesRealConnections(t *testing.T) {
	l, err := conn.Listen("iwarp", "127.0.0.1:0")
	require.NoError(t, err)
	server := &http.Server{Handler: Handler()}
	go server.Serve(l) //nolint:errcheck // it ends with Close
	defer server.Close()

	var d conn.Dialer
	client := &http.Client{Transport: &http.Transport{DialContext: d.HTTPDialer("rdma"), DisableKeepAlives: true}}
	resp, err := client.Get(fmt.Sprintf("http://%v/?addr=%[1]v", l.Addr()))
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Regexp(t, `(?s)\n\d+ +listener +listening +iwarp/software .*(\n\d+ +stream +open +iwarp/software .*){2}\n# 3 shown`, string(body))
}

func BenchmarkPage(b *testing.B) {
	for _, query := range []string{"", "limit=100000", "limit=100000&format=json"} {
		b.Run(query, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				get(many(100_000), query)
			}
		})
	}
}
