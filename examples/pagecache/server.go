package main

import (
	"errors"
	"net/http"
	"strconv"
)

// ticketHeader has the ticket in an answer that grants a lease. Location has the lease's URL.
const ticketHeader = "Transfer-Ticket"

const maxKeyLen = 1 << 10

// statusErrors are the errors that a client can tell apart.
var statusErrors = map[int]error{
	http.StatusNotFound:              errMissing,
	http.StatusRequestEntityTooLarge: errTooLarge,
	http.StatusServiceUnavailable:    errFull,
	http.StatusGone:                  errNoLease,
	http.StatusConflict:              errUnfinished,
}

// newHandler returns the control plane of c.
func newHandler(c *cache) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /puts", func(w http.ResponseWriter, r *http.Request) {
		key := r.URL.Query().Get("key")
		size, err := strconv.Atoi(r.URL.Query().Get("size"))
		if key == "" || len(key) > maxKeyLen || err != nil || size < 1 {
			http.Error(w, "a put needs a key of 1 to 1024 bytes, and a size of at least 1", http.StatusBadRequest)
			return
		}
		l, err := c.beginPut(key, size)
		grant(w, l, err)
	})
	mux.HandleFunc("POST /gets", func(w http.ResponseWriter, r *http.Request) {
		l, err := c.beginGet(r.URL.Query().Get("key"))
		grant(w, l, err)
	})
	mux.HandleFunc("DELETE /leases/{id}", func(w http.ResponseWriter, r *http.Request) {
		if err := c.end(r.PathValue("id")); err != nil {
			refuse(w, err)
		}
	})
	return mux
}

func grant(w http.ResponseWriter, l *lease, err error) {
	if err != nil {
		refuse(w, err)
		return
	}
	w.Header().Set(ticketHeader, l.Ticket().String())
	w.Header().Set("Location", "/leases/"+l.id)
	w.WriteHeader(http.StatusCreated)
}

func refuse(w http.ResponseWriter, err error) {
	status := http.StatusInternalServerError
	for s, known := range statusErrors {
		if errors.Is(err, known) {
			status = s
		}
	}
	http.Error(w, err.Error(), status)
}
