//go:build linux && lab

package hardware

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

var whole = flag.Bool("whole", false, "have TestLabHardware run the whole suite, as its script builds it")

// asNobody runs a command without root, and with Linux's usual limit.
const asNobody = "prlimit --memlock=8388608 setpriv --reuid=65534 --regid=65534 --clear-groups"

// remoteShell reaches the lab's shell on the machine that it is given.
const remoteShell = `#!/bin/bash
exec socat -t 10 - "TCP:$1:22,nodelay" < <(printf 'exec env TMPDIR=%%q %s sh -c %%q\n' "$PEER_TMP" "$2"; exec cat)
`

// follow logs a report as it grows, and returns it with the exit status.
func follow(t *testing.T, p *lab.Process) (string, error) {
	for shown := 0; ; { // the suite has its own limit
		err := p.Exit(time.Second)
		out := p.Output()
		if len(out) > shown {
			t.Log("\n" + strings.TrimSuffix(out[shown:], "\n"))
			shown = len(out)
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return out, err
		}
	}
}

// omitted returns the checks that a report has as not applicable.
func omitted(report string) (names []string) {
	for _, m := range regexp.MustCompile(`(?m)^n/a +(.*?)  `).FindAllStringSubmatch(report, -1) {
		names = append(names, m[1])
	}
	return names
}

// TestLabHardware runs the suite from guest 2 to guest 1, without root.
func TestLabHardware(t *testing.T) {
	here, there := lab.Guest(t, 2), lab.Guest(t, 1)
	program, flags, rails := os.Args[0], "-quick -limit 4m", []lab.Rail{lab.RXE1}
	if *whole {
		rails = append(rails, lab.SIW)
		program, flags = filepath.Join(lab.Dir(t), "hardware"), ""
		lab.Host.Run(t, "CGO_ENABLED=0 go test -c -tags hardware,rdmadevice -ldflags -w -o %s", program)
	}
	program = here.Install(t, program)
	shell := filepath.Join(lab.Dir(t), "shell")
	require.NoError(t, os.WriteFile(shell, fmt.Appendf(nil, remoteShell, asNobody), 0o755))

	if *whole {
		const second = "198.18.1.112"
		here.Run(t, "ip address add %s/24 dev rail1", second)
		t.Cleanup(func() { here.Run(t, "ip address delete %s/24 dev rail1", second) })
		t.Run("OneHost", func(t *testing.T) {
			t.Parallel()
			_, err := follow(t, here.Start(t, "%s %s -quick -shell false %v %s", asNobody, program, here.Addr(lab.RXE1), second))
			require.NoError(t, err)
		})
	}
	for _, rail := range rails {
		t.Run(rail.Device(), func(t *testing.T) {
			t.Parallel()
			tmp := strings.TrimSpace(there.Run(t, "%s mktemp -d", asNobody))
			report, err := follow(t, here.Start(t, "PEER_TMP=%s %s %s %s -shell %s -host 198.18.9.11 %v %v",
				tmp, asNobody, program, flags, shell, here.Addr(rail), there.Addr(rail)))
			require.NoError(t, err)

			want := []string{"subnet paths >", "subnet paths <"}
			if rail == lab.SIW {
				want = append(want, "class >", "class <", "datagrams >", "datagrams <", "connected datagrams >", "connected datagrams <")
				if *whole {
					want = append(want, "datagram conformance, local", "datagram conformance, peer")
				}
			}
			require.ElementsMatch(t, want, omitted(report))
			for _, x := range exchanges {
				require.Regexp(t, `(?m)^(passed|n/a) +`+x.name+` [<>]`, report)
			}
			require.Contains(t, report, rail.Network()+"/adapter")
			require.Equal(t, 2, strings.Count(report, "uid 65534"))
			require.Regexp(t, `libibverbs\.so\.1\.\d+\.\d+`, report)

			// The peer is left with no file and no process.
			there.Run(t, `rmdir %s && ! grep -lsaF TMPDIR=%[1]s /proc/[0-9]*/environ`, tmp)
		})
	}
}

// TestLabHardwareRefusals runs on the host, which has no device.
func TestLabHardwareRefusals(t *testing.T) {
	local, absent := lab.Host.Addr(lab.RXE1).String(), "198.18.1.99"
	for _, c := range []struct {
		args, want string
		status     lab.ExitStatus
	}{
		{local + " " + local, "FAILED +adapter .* never uses a software back end", exitFailed},
		{"-shell false " + local + " " + absent, "FAILED +start .* did not start", exitFailed},
		{"-limit 1ns " + local + " " + local, "reached its -limit", exitFailed},
		{absent + " " + local, "not an address of this host", exitUsage},
		{local + " node2", `"node2" is not the IP address`, exitUsage},
		{local, "give two addresses", exitUsage},
	} {
		out, err := lab.Host.Try(t, "%s %s", lab.Quote(os.Args[0]), c.args)
		require.ErrorIs(t, err, c.status, out)
		require.Regexp(t, c.want, out)
	}
}

// TestLabHardwareLeavesNothing ends a session while the agent has a paused child,
// which is a script in rstream's place. It needs no device.
func TestLabHardwareLeavesNothing(t *testing.T) {
	for name, end := range map[string]func(*host){
		"InputEnds":   func(h *host) { h.input.Close() },
		"AgentKilled": func(h *host) { _ = h.process.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			bin, tmp := t.TempDir(), t.TempDir()
			for file, script := range map[string]string{
				"shell":   `eval "exec $2"`,
				"rstream": `echo $$ >"$0.pid"; kill -STOP $$`,
			} {
				require.NoError(t, os.WriteFile(filepath.Join(bin, file), []byte("#!/bin/sh\n"+script), 0o755))
			}
			t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
			t.Setenv("TMPDIR", tmp)
			h, err := startRemote(t.Context(), "peer", settings{}, options{shell: "shell", program: self})
			require.NoError(t, err)
			defer h.close()
			files, err := os.ReadDir(tmp)
			require.NoError(t, err)
			require.Empty(t, files)

			j := h.start("rstream as client"+dialing, "127.0.0.1:1", checkLimit)
			paused := func() bool {
				return strings.Contains(contents("/proc", contents(bin, "rstream.pid"), "status"), "T (stopped)")
			}
			require.Eventually(t, paused, lab.Patience, 10*time.Millisecond)
			end(h)
			_, err = j.wait(t.Context())
			require.ErrorContains(t, err, "the agent has ended")
			require.Eventually(t, func() bool { return !paused() }, lab.Patience, 10*time.Millisecond)
		})
	}
}
