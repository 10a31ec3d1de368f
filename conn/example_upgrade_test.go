package conn_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A stream dialed to a Service's address moves to the adapters if it can. Here it does not:
// on one host shared memory comes first, and UpgradeTo rules out whatever this host offers.
func ExampleDialer_upgrade() {
	ctx := context.Background()
	lc := conn.ListenConfig{Upgrade: true}
	l, err := lc.Listen(ctx, "rdma", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	storageNetwork := netip.MustParsePrefix("192.0.2.0/24")
	d := conn.Dialer{Upgrade: true, UpgradeTo: []netip.Prefix{storageNetwork}}
	c, err := d.DialStream(ctx, "rdma", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println("upgraded:", c.Info().Upgraded)
	// Output: upgraded: false
}
