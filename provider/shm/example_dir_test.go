package shm_test

import (
	"context"
	"log"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

// Two containers have mounted one directory. Software iWARP serves the peers that have not.
func ExampleConfig() {
	providers := []provider.Provider{shm.New(shm.Config{Dir: "/run/rdmaconn"}), iwarp.Software(iwarp.Config{})}
	lc := conn.ListenConfig{Providers: providers} // in one container
	d := conn.Dialer{Providers: providers}        // in the other

	l, err := lc.Listen(context.Background(), "rdma", ":7471")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	c, err := d.Dial("rdma", "cache:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
}
