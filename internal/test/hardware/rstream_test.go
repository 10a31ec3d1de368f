//go:build linux && (hardware || lab)

package hardware

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/test/lab/rstream"
)

// rstreamRun goes round rstream's ring of 1 MiB, and both ends verify it.
var rstreamRun = rstream.Test{Size: 100_001, Count: 4, Iterations: 3, Verify: true}

// runRstream runs rstream and returns its output. It calls watch for each line.
func runRstream(ctx context.Context, line string, watch func(string)) (string, error) {
	words := strings.Fields(line)
	for _, program := range []string{"rstream", words[0]} {
		if _, err := exec.LookPath(program); err != nil {
			return "", notApplicable("the peer has no " + program)
		}
	}
	r, w, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer r.Close()
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.Stdout, cmd.Stderr = w, w
	exited, err := startChild(cmd)
	w.Close()
	if err != nil {
		return "", err
	}
	var out strings.Builder
	for lines := bufio.NewScanner(io.TeeReader(r, &out)); lines.Scan(); {
		watch(lines.Text())
	}
	if err := <-exited; err != nil {
		return "", fmt.Errorf("rstream: %w: %q", err, out.String())
	}
	return out.String(), nil
}

func runRstreamServer(ctx context.Context, e *end) error {
	// rstream cannot say which port it took, so it is given one that was free.
	l, err := e.listenConfig().Listen(ctx, e.Network, e.anyPort())
	if err != nil {
		return err
	}
	addr := l.Addr().(*net.TCPAddr).AddrPort()
	l.Close()

	// On siw, rstream loses unsent data when it closes, so it is told to expect one
	// more iteration. It answers only what it has verified, and the dialer checks
	// the answers.
	longer, listened := rstreamRun, false
	longer.Iterations++
	out, err := runRstream(ctx, longer.ServerCommand(addr), func(line string) {
		if !listened && strings.HasPrefix(line, "name") { // its table's heading
			listened = true
			e.printf("%v", addr)
		}
	})
	switch {
	case listened:
		return nil
	case err == nil:
		return fmt.Errorf("rstream did not listen: %q", out)
	}
	return err
}

func dialRstream(ctx context.Context, e *end) error {
	c, err := e.dial(ctx, e.dialer())
	if err != nil {
		return err
	}
	if _, err := rstreamRun.Client(c); err != nil {
		return err
	}
	e.printf("%d bytes each way, verified at both ends", c.Stats().BytesReceived)
	return c.Close()
}

func acceptRstream(ctx context.Context, e *end) error {
	c, err := e.acceptOne(ctx)
	if err != nil {
		return err
	}
	if _, err := rstreamRun.Server(c); err != nil {
		return err
	}
	e.printf("%d bytes each way, verified at both ends", c.Stats().BytesReceived)
	return c.Close()
}

func runRstreamClient(ctx context.Context, e *end) error {
	addr, err := netip.ParseAddrPort(e.target)
	if err != nil {
		return err
	}
	out, err := runRstream(ctx, rstreamRun.ClientCommand(addr), func(string) {})
	if err == nil {
		_, err = rstreamRun.Elapsed(out)
	}
	return err
}
