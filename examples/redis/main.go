// Redis is a go-redis client over RDMA. It runs each line of its input as a command,
// and prints the reply. redis-server speaks only TCP, so a proxy runs beside it:
//
//	rdmaconn proxy --listen :7471 --to-tcp 127.0.0.1:6379
//	echo INCR visits | redis cache:7471
//
// It is a module of its own, so that rdmaconn does not depend on go-redis. Nothing
// here authenticates or encrypts, and whoever reaches the proxy reaches the server.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/rdmaconn/rdmaconn/conn"
)

func main() {
	log.SetFlags(0)
	var d conn.Dialer
	network := flag.String("network", "rdma", "rdma, ib, roce, iwarp or shm")
	idle := flag.Int("idle", 0, "`connections` to keep ready in the pool")
	flag.BoolVar(&d.PlainTCP, "plain-tcp", false, "accept a server that has no proxy yet")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("want the address of a proxy, such as cache:7471")
	}

	// The pool needs the *conn.Conn itself, and not a wrapper: it calls SyscallConn to
	// learn whether the server has closed an idle connection.
	client := redis.NewClient(&redis.Options{
		Network:      *network,
		Addr:         flag.Arg(0),
		Dialer:       d.DialContext,
		MinIdleConns: *idle,
		MaxRetries:   -1, // a command such as INCR must not run twice
	})
	err := runCommands(context.Background(), client)
	if err = errors.Join(err, client.Close()); err != nil {
		log.Fatalf("%q", err)
	}
}

// runCommands runs the lines of standard input, until one of them fails.
func runCommands(ctx context.Context, client *redis.Client) error {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		var command []any
		for word := range strings.FieldsSeq(lines.Text()) {
			command = append(command, word)
		}
		if len(command) == 0 {
			continue
		}
		reply, err := client.Do(ctx, command...).Result()
		if err != nil && !errors.Is(err, redis.Nil) {
			return err
		}
		fmt.Printf("%q\n", fmt.Sprint(reply))
	}
	return lines.Err()
}
