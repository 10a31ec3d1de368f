package rdmacore

import (
	"errors"
	"syscall"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
)

// TestEventsInAnyOrder gives each phase every sequence of three events,
// including unknown ones.
func TestEventsInAnyOrder(t *testing.T) {
	const kinds = 17
	for _, iwarp := range []bool{false, true} {
		for p := idle; p <= established; p++ {
			for n := range ffi.EventType(kinds * kinds * kinds) {
				h := newHandshake(iwarp, cmQuirks{})
				sequence := []ffi.EventType{n % kinds, n / kinds % kinds, n / kinds / kinds}
				var outcomes []error
				h.notifyOnEnd(func(err error) { outcomes = append(outcomes, err) })
				h.expect(p)
				answers, removed := 0, false
				for _, kind := range sequence {
					ended := len(outcomes) > 0
					h.handle(event{kind: kind, status: -int32(syscall.ETIMEDOUT)})
					removed = removed || kind == ffi.EventDeviceRemoval
					if len(h.answers) > 0 {
						<-h.answers
						answers++
						if ended {
							t.Fatalf("phase %d, events %v: an answer after the end", p, sequence)
						}
					}
				}
				removalIgnored := removed && len(outcomes) == 0
				if answers > 1 || len(outcomes) > 1 || removalIgnored || errors.Is(h.err, syscall.ETIMEDOUT) {
					t.Fatalf("phase %d, events %v: %d answers, outcomes %v", p, sequence, answers, outcomes)
				}
			}
		}
	}
}
