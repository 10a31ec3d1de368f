//go:build linux && (hardware || lab)

package hardware

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode"
)

// A notApplicable error explains why a check does not apply to these hosts.
type notApplicable string

func (n notApplicable) Error() string { return string(n) }

// A report is printed as it grows, so that it is of use however the run ends.
type report struct {
	out                     io.Writer
	began                   time.Time
	passed, failed, omitted int
}

func (r *report) heading(format string, args ...any) { r.text("\n## " + fmt.Sprintf(format, args...)) }

// text prints lines, with control characters replaced.
func (r *report) text(lines ...string) {
	for _, line := range lines {
		fmt.Fprintln(r.out, strings.Map(func(c rune) rune {
			if c == '\n' || c == '\t' || unicode.IsPrint(c) {
				return c
			}
			return unicode.ReplacementChar
		}, line))
	}
}

// row records the outcome of a check, and reports whether it passed.
func (r *report) row(name string, details []string, err error) bool {
	verdict, count := "passed", &r.passed
	if _, omitted := errors.AsType[notApplicable](err); omitted {
		verdict, count = "n/a", &r.omitted
	} else if err != nil {
		verdict, count = "FAILED", &r.failed
	}
	*count++
	if err != nil {
		details = append([]string{err.Error()}, details...)
	}
	detail := strings.ReplaceAll(strings.Join(details, "\n"), "\n", "\n          ")
	r.text(strings.TrimRight(fmt.Sprintf("%-7s %-33s %s", verdict, name, detail), " "))
	return err == nil
}

// finish prints the totals, and reports whether all was well.
func (r *report) finish() bool {
	r.text("", fmt.Sprintf("%d passed, %d failed, %d not applicable, in %v",
		r.passed, r.failed, r.omitted, time.Since(r.began).Round(time.Second)))
	return r.failed == 0
}
