// Package doctor finds what keeps a host from using RDMA, or from using it well,
// and says what to do about it. It leaves nothing changed.
//
// host.go gathers facts about this host, with trial.go, which uses each device, and
// system_linux.go. access.go, port.go, process.go, routing.go and software.go turn the facts
// into findings. sharedmemory.go tries shared memory. peer.go probes a listener, with one
// goroutine for each provider. shortage.go has the remedies for a lack of resources, in any
// check. The package has no locks.
package doctor

import (
	"errors"
	"fmt"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Status says how much a finding matters.
type Status string

// The statuses. Every one but OK comes with a remedy.
const (
	OK      Status = "ok"
	Note    Status = "note"    // something is absent that the host may not need
	Warning Status = "warning" // it works, but worse than it could
	Failure Status = "failure" // something that is there cannot be used
)

// A Finding is the outcome of one check.
type Finding struct {
	Status Status `json:"status"`
	Check  string `json:"check"`
	// Subject is what was checked, if there are several.
	Subject string `json:"subject,omitempty"`
	Detail  string `json:"detail"`
	Remedy  string `json:"remedy,omitempty"`
}

// A check makes the findings about one subject.
type check struct{ name, subject string }

// found returns a finding. If one of args is an error that is due to a shortage, the check
// has found out nothing else, and the shortage's remedy is used in place of the one given.
func (c check) found(status Status, remedy, format string, args ...any) Finding {
	for i, arg := range args {
		if err, ok := arg.(error); ok && shortageRemedy(err) != "" {
			remedy = shortageRemedy(err)
			args[i], _, _ = strings.Cut(detailOf(err), "; ")
		}
	}
	detail := fmt.Sprintf(format, args...)
	return Finding{Status: status, Check: c.name, Subject: c.subject, Detail: detail, Remedy: remedy}
}

func (c check) ok(format string, args ...any) Finding { return c.found(OK, "", format, args...) }

// failed returns a finding for err. The library's errors may have a remedy after their last
// semicolon. If err has one, it is used in place of the remedy given.
func (c check) failed(status Status, remedy string, err error) Finding {
	if shortageRemedy(err) != "" {
		return c.found(status, remedy, "%v", err)
	}
	detail := detailOf(err)
	if i := strings.LastIndex(detail, "; "); i >= 0 {
		detail, remedy = detail[:i], detail[i+2:]
	}
	return c.found(status, remedy, "%s", detail)
}

// outcome is like failed, but if err is nil it returns a passed check with the given detail.
func (c check) outcome(status Status, remedy string, err error, passed string) Finding {
	if err == nil {
		return c.ok("%s", passed)
	}
	return c.failed(status, remedy, err)
}

// detailOf returns the text of err, with its cause first. It leaves out that there is no
// device, since the finding is about one that is there.
func detailOf(err error) string {
	text := err.Error()
	if staged, ok := errors.AsType[*verbs.StageError](err); ok {
		text = strings.TrimPrefix(text, string(staged.Stage)+": ")
	}
	return strings.TrimPrefix(text, verbs.ErrNoDevice.Error()+": ")
}
