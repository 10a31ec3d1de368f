package guarantees

import (
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"

	"github.com/rdmaconn/rdmaconn/provider"
)

var scale = flag.Int("scale", 1, "multiply the number of seeds by this")

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// serveEcho returns when l and all its connections have been closed.
func serveEcho(l net.Listener) {
	var served sync.WaitGroup
	defer served.Wait()
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		served.Go(func() {
			defer c.Close()
			_, _ = io.Copy(c, c) // the dialer notices a failure
		})
	}
}

// allSeedsRan reports whether no -run pattern picked among the subtests.
func allSeedsRan() bool { return !strings.Contains(flag.Lookup("test.run").Value.String(), "/") }

// pathList prints a path on each line.
type pathList []provider.Path

func (l pathList) String() string {
	var b strings.Builder
	for _, p := range l {
		fmt.Fprintf(&b, "\n  %v, which lists %v", p, p.Components)
	}
	return b.String()
}
