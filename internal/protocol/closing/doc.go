// Package closing decides how long Close waits for the peer, and finishes in the
// background what it does not wait for. Streams, multipath connections and
// endpoints all close through [Finish]. docs/closing.md has the rules as a user
// sees them.
//
// Two promises pull in opposite directions. A program may write, close and exit,
// and this library's transport ends with the process, so Close has to wait. But a
// timeout must end any wait, and net/http enforces its timeouts by calling Close.
//
// # Terms
//
//   - Data is proven once the peer has confirmed that it has arrived.
//   - The end is the message that tells the peer that this side has closed.
//   - A cancellation is a Close that interrupts a blocked call.
//   - A close lingers while it goes on in the background, and is abandoned if it
//     ends there with data unproven.
//
// # Files
//
// closing.go has the interface and the steps of a close, patience.go decides when
// to stop waiting, series.go shortens the wait for TLS's alerts, and background.go
// holds the closes that linger. snapshot.go has the type in which a connection reports
// its state.
//
// # Locks and goroutines
//
// One mutex guards the process's counts, and nothing is called while it is held.
// Each lingering close has a goroutine. No channel or timer is shared between
// closes, so connections in different testing/synctest bubbles never meet.
package closing
