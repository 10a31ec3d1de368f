package conn_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
)

// Requests that are still running during a graceful shutdown can replace a path that they lose.
func ExampleListener_Graceful() {
	l, err := conn.Listen("iwarp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close() // this frees the port
	server := &http.Server{ReadHeaderTimeout: 10 * time.Second}
	served := make(chan error, 1)
	go func() { served <- server.Serve(l.(*conn.Listener).Graceful()) }()

	// Shutdown stops new connections at once, and waits for the requests.
	if err := server.Shutdown(context.Background()); err != nil {
		log.Print(err)
	}

	fmt.Println(<-served)
	_, err = conn.Dial("iwarp", l.Addr().String())
	fmt.Println("refused:", errors.Is(err, conn.ErrNoListener))
	// Output:
	// http: Server closed
	// refused: true
}
