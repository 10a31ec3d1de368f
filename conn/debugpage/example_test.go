package debugpage_test

import (
	"log"
	"net/http"
	"time"

	"github.com/rdmaconn/rdmaconn/conn/debugpage"
)

// With this, curl localhost:6060/debug/rdmaconn lists the process's connections.
func ExampleHandler() {
	mux := http.NewServeMux()
	mux.Handle("/debug/rdmaconn", debugpage.Handler())
	server := http.Server{Addr: "localhost:6060", Handler: mux, ReadHeaderTimeout: time.Minute}
	log.Fatal(server.ListenAndServe())
}
