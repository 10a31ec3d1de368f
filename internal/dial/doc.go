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
// winner is the candidate that connected.
//
// [Stream] races the candidates as RFC 8305 (Happy Eyeballs) does, and [InTurn]
// tries one at a time. [Probe] opens a measuring connection on one given path.
//
// # Files
//
//   - dial.go has the entry points, and probe.go the one for probes.
//   - lookup.go, providers.go and candidates.go list the candidates, and winners.go
//     moves a recent winner to the front.
//   - race.go decides when each attempt starts. attempt.go and retry.go make one attempt.
//   - multipath.go opens a stream over several paths, and redial.go replaces the
//     paths that it loses.
//   - errors.go ranks the failures and describes them.
//
// # Locks and goroutines
//
// A race starts one goroutine for each candidate that it tries. Only the calling
// goroutine changes the list of candidates. When the race ends it cancels the
// other attempts, but does not wait for them: an attempt that connects too late
// aborts its own connection.
//
// The process-wide cache of recent winners has its own lock, and redialer.mu
// guards the paths of one multipath connection. Neither is held while another
// lock is taken.
package dial
