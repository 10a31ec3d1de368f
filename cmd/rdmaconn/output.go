package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/rdmaconn/rdmaconn/conn"
)

// printable escapes the characters in s that could control a terminal. It keeps newlines and tabs.
func printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsGraphic(r) || r == '\n' || r == '\t' {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// logf prints a line on cmd's standard error.
func logf(cmd *cobra.Command, format string, args ...any) {
	fmt.Fprintln(cmd.ErrOrStderr(), printable(fmt.Sprintf(format, args...)))
}

func writeJSON(w io.Writer, v any) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(v)
}

// A failure is the part of a report that says why it is incomplete.
type failure struct {
	Error string `json:"error,omitempty"`
}

func (f *failure) fail(err error) { f.Error = err.Error() }

// writeOutcome writes report as JSON, even if it is incomplete. If err is not nil, it is
// added to the report and returned.
func writeOutcome(w io.Writer, report interface{ fail(error) }, err error) error {
	if err != nil {
		report.fail(err)
	}
	return errors.Join(err, writeJSON(w, report))
}

// isTerminal reports whether a reader or a writer is a terminal.
func isTerminal[Stream any](s Stream) bool {
	f, ok := any(s).(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// providerName returns the name of a connection's provider, as in "iwarp/software".
func providerName(info conn.Info) string { return info.Network + "/" + string(info.Backend) }

// describeCarrier returns a connection's provider, and its device if it has one.
func describeCarrier(info conn.Info) string {
	if info.Path.Device == "" {
		return providerName(info)
	}
	return providerName(info) + " on " + info.Path.Device
}

// logListening prints l's address and the bindings that failed, or all of them if verbose.
func logListening(cmd *cobra.Command, l *conn.Listener, verbose bool) {
	logf(cmd, "listening on %v", l.Addr())
	for _, b := range l.Bindings() {
		failed := b.Err != nil && !errors.Is(b.Err, conn.ErrNoDevice)
		if verbose || failed {
			logf(cmd, "  %v", b)
		}
	}
}

// logConnected prints c's provider, kind and paths, why other providers were not used, and
// the settings that could not be applied.
func logConnected(cmd *cobra.Command, c *conn.Conn) {
	info := c.Info()
	logf(cmd, "connected %v to %v over %s", c.LocalAddr(), c.RemoteAddr(), describeCarrier(info))
	kindOf(info).log(cmd)
	for i, p := range info.Paths {
		logf(cmd, "  %s", describePath(i, p))
	}
	for _, other := range info.Others {
		logf(cmd, "  not %v", other)
	}
	for _, setting := range info.Unapplied {
		logf(cmd, "  %s", setting)
	}
}

// clearLine moves a terminal's cursor to the start of the line, and erases the line.
const clearLine = "\r\x1b[K"

func showProgress(w io.Writer, done, total int, next string) {
	const width = 24
	filled := width * done / total
	fmt.Fprintf(w, "%s[%s%s] %s", clearLine, strings.Repeat("#", filled), strings.Repeat(" ", width-filled), next)
}

// describePath returns one line with the state and the route of a connection's path i.
func describePath(i int, p conn.PathInfo) string {
	line := fmt.Sprintf("path %d is %s", i, p.State)
	if p.FalseAlarms > 0 {
		line += fmt.Sprintf(", false alarms %d", p.FalseAlarms)
	}
	if p.Path.Provider != nil {
		line += ": " + p.Path.String()
	}
	if p.Err != nil {
		line += fmt.Sprintf(" (%v)", p.Err)
	}
	return line
}
