// Package debugpage serves the list of a process's connections and listeners over HTTP.
// The list is that of [conn.Sockets]. Importing the package registers nothing:
//
//	mux.Handle("/debug/rdmaconn", debugpage.Handler())
//
// The page shows the addresses of all peers, and asks for no password. Serve it where
// only operators can reach it, as with net/http/pprof.
package debugpage

import (
	"cmp"
	"context"
	"encoding/json"
	"iter"
	"net/http"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// Handler returns the handler of the page, which shows one line of text for each socket,
// oldest first. These query parameters change that, and any other is an error:
//
//	format=json    JSON, whose fields docs/monitoring.md lists
//	kind=stream    only this [conn.SocketKind]
//	state=failed   only this [conn.SocketState]
//	provider=tcp   only this network, back end, or both, as in roce/adapter
//	addr=10.0.0.2  only those with this IP address, prefix, :port or ip:port at either end
//	after=4711     only those with a higher ID, to continue a list that was cut short
//	limit=50       at most this many, from 0 to 100000; the default is 1000
//
// The page also says how many sockets match in all.
func Handler() http.Handler { return handler{conn.Sockets()} }

type handler struct{ sockets iter.Seq[conn.Socket] }

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	// Errors can quote a peer, so a browser must not take the page for HTML.
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		header.Set("Allow", "GET, HEAD")
		http.Error(w, "the page can only be read", http.StatusMethodNotAllowed)
		return
	}
	q, err := parseQuery(r.URL.RawQuery)
	if err != nil {
		http.Error(w, printable(err.Error()), http.StatusBadRequest)
		return
	}
	p, err := h.list(r.Context(), &q)
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	// A write fails only if the client has gone, so there is nobody to tell.
	if q.json {
		header.Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(p)
	} else {
		header.Set("Content-Type", "text/plain; charset=utf-8")
		_ = p.writeText(w)
	}
}

// A page is the answer to one request.
type page struct {
	// Total counts the process's sockets, and Matching those that pass the filters.
	Total    int    `json:"total"`
	Matching int    `json:"matching"`
	Sockets  []*row `json:"sockets"`
}

// list returns the oldest sockets that match q. It fails only if ctx ends.
func (h handler) list(ctx context.Context, q *query) (*page, error) {
	p := &page{Sockets: []*row{}}
	var highest uint64 // the highest ID on the page
	for s := range h.sockets {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		p.Total++
		if !q.matches(&s) {
			continue
		}
		p.Matching++
		// A socket that was slow to read comes late, and may still belong on a full page.
		if len(p.Sockets) < q.limit || s.ID < highest {
			p.Sockets = append(p.Sockets, newRow(&s, time.Now()))
			highest = max(highest, s.ID)
		}
	}
	slices.SortFunc(p.Sockets, func(a, b *row) int { return cmp.Compare(a.ID, b.ID) })
	p.Sockets = p.Sockets[:min(len(p.Sockets), q.limit)]
	return p, nil
}
