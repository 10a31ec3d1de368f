//go:build lab

package examples

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// The gRPC example is a module of its own, so the lab runs it as a program.
func TestLabGRPC(t *testing.T) {
	program := filepath.Join(lab.Dir(t), "grpc")
	lab.Host.Run(t, "go build -C grpc -o %s .", program)
	server, client := lab.Guest(t, 1), lab.Guest(t, 2)
	listener := server.Start(t, "%s -network roce -listen %v:0", server.Install(t, program), server.Addr(lab.RXE1))
	grpc := client.Install(t, program) + " -network roce " + listener.WaitFor(`listening on (\S+)`)[1]

	blob := filepath.Join(lab.Dir(t), "blob")
	lab.Host.Run(t, "head -c 3000001 /dev/urandom >%s", blob)
	out := client.Run(t, "set -eo pipefail; %[1]s put blob <%[2]s; %[1]s size blob; %[1]s get blob | cmp - %[2]s", grpc, blob)
	require.Contains(t, out, "\n3000001\n")
	require.Equal(t, 3, strings.Count(out, "connected: roce/adapter rxe1 "), out)
}
