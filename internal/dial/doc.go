// Package dial turns a network name and an address into an open connection. It
// looks up names, filters providers, orders the ways to connect, retries, and
// explains a failure. Package conn, package pathsel and the command all use it.
//
// # Terms
//
// A provider is one implementation of an interconnect, such as the host's RoCE
// adapters or software iWARP. A candidate is one way to connect: a provider and
// a remote address, or one path from the caller's [Config.Paths]. An attempt is
// the use of one candidate, including its retries after transient errors. The
// winner is the candidate that connected. One candidate outranks another if using
// the other would be falling back, as from an adapter to software.
//
// [Stream] races the candidates, and [InTurn] tries one at a time. Equal candidates
// race as in RFC 8305 (Happy Eyeballs), but one that is outranked waits for evidence
// that the better one does not work: docs/dialing.md has the rules. [Probe] opens a
// measuring connection on one given path.
//
// # Files
//
//   - dial.go has the entry points, and probe.go the one for probes.
//   - lookup.go, providers.go and candidates.go list the candidates, and failures.go
//     moves those that failed recently to the end.
//   - race.go and inturn.go start and end the attempts, by the rules in evidence.go.
//   - attempt.go and retry.go make one attempt, and progress.go follows it.
//   - control.go takes the user's Control function to attempts with no socket, and to probes.
//   - hostcheck.go tells a slow listener from a host that cannot be reached.
//   - timeout.go bounds the attempts, without counting the wait for a turn.
//   - multipath.go opens a stream over several paths, and redial.go replaces the
//     paths that it loses.
//   - upgrade.go opens the first connection of an upgrade, and claim.go the second.
//   - plain.go falls back to plain TCP, on the evidence that plainsearch.go finds and
//     plainserver.go remembers.
//   - local.go puts a stream on shared memory.
//   - errors.go ranks the failures, and describe.go words them.
//   - labels.go finds the kinds of failure domain, and the interfaces in labels, that name nothing.
//
// # Locks and goroutines
//
// A race starts one goroutine for each candidate that it tries. InTurn makes its
// attempts on the calling goroutine, and starts one that decides when to give each up.
// Host checks have one goroutine, and one for each check. They all end with the attempt.
// A dial that may fall back to plain TCP has one more for each iWARP handshake in progress.
// A port check and a recheck have one each, which can outlive the dial by a failure timeout.
// The first connection of an upgrade has one that waits for the listener to drop it.
//
// Only the calling goroutine changes the list of candidates. When a race ends it cancels
// the other attempts, but does not wait for them: an attempt that connects too late
// aborts its own connection. An adapter's attempt that software has outrun is not
// cancelled, so that its result can correct what is remembered.
//
// server.mu is held while the cache of servers is locked, and while searches are cancelled.
// connectTimeout.mu is held while progress.mu or the gate's lock is taken. Those two, the
// locks of the process-wide caches, and redialer.mu, which guards the paths of one
// multipath connection, are never held while another is taken.
package dial
