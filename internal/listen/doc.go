// Package listen holds a port on several providers at once, and serves what
// arrives there.
//
// An RDMA port number belongs to one provider and often to one address, so
// listening on ":7471" takes many sockets. A binding is one of them: a provider,
// an address, and either a socket or the reason why there is none. A [Binder]
// keeps the bindings up to date as devices and addresses come and go. A provider whose
// addresses cannot be listed for the moment keeps the bindings that it has.
//
// [Requests] passes connection requests to its caller, and answers probes from
// package pathsel itself. [Streams] builds on it: it completes each handshake and
// queues the connection for Accept. [Endpoints] queues the requests themselves.
// [Datagrams] binds the sockets of a datagram table. Results are reported in package
// dial's Attempt, AttemptsError and Conn.
//
// # Files
//
//   - listen.go has the settings, and the entry points for requests and datagrams.
//   - targets.go decides what should be bound, and binder.go keeps it bound.
//   - streams.go completes the handshakes of streams, and endpoints.go passes requests on.
//   - upgrade.go makes offers to the dialers that ask for an upgrade, and checks their claims.
//   - tcp.go uses the TCP port for plain clients and upgrades, or adopts it.
//   - shutdown.go drains and closes a listener of streams.
//   - local.go offers shared memory to the dialers that ask for it.
//   - queue.go holds either for the application, and bounds the backlog.
//   - snapshot.go reports on that queue, for the list of sockets.
//   - request.go makes a request wait while the listener is overloaded or has no descriptor.
//   - advertise.go lists the listener's addresses for probes, and describes their paths.
//
// # Locks
//
//   - Binder.mu guards the bindings. It is held while sockets are opened and closed,
//     and while Tracer.Bound runs. Binder.Bindings takes no lock, so that the hook
//     may call it.
//   - acceptQueue.mu guards the accept queue. No other lock is taken under it.
//   - advertiser.mu guards the cached list of addresses. It is held while providers
//     list their devices.
//
// None of the three is taken while another is held.
//
// # Goroutines
//
//   - A Binder has one that follows changes, and one for each socket. Binder.Close
//     ends them and waits for them. Each socket is opened on a goroutine of its own,
//     for which Close waits only briefly.
//   - A socket's goroutine starts one for each probe and each offer of shared memory, and ends them before it ends.
//   - A StreamListener starts one for each handshake. Its StopAccepting cancels all but
//     the joins. Its Close cancels them all, and waits for them. Its Drain starts one,
//     which ends when the silent plain clients have been queued, or with Close.
//   - An EndpointListener starts one for each request that waits for a place in the
//     backlog, and ends them likewise.
package listen
