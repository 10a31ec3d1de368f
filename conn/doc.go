// Package conn opens connections over InfiniBand, RoCE and iWARP by IP address.
//
// [Dial] and [Listen] work like the functions of those names in package net. They
// give a [net.Conn] on which code written for TCP runs unchanged:
//
//	c, err := conn.Dial("rdma", "storage:7471")
//
// The networks are "ib", "roce", "iwarp", "shm" for shared memory, and "rdma" for the
// best available. A stream on "rdma" to its own host uses shared memory if it can.
// A 4 or a 6 at the end of the name limits it to one version of IP, as in "tcp4".
// If the host has an RDMA adapter, connections use it through the rdma-core
// libraries. If it has none, this library speaks the same wire protocols in
// software. Each such implementation is a provider, and [SystemProviders] lists
// the default ones. A [Dialer] and a [ListenConfig] hold the settings for every
// kind of connection below. They have the usual settings of their namesakes in package
// net, and [HasSocket] tells a Control function whether it can set socket options.
//
// # Streams
//
// A [Conn] is a reliable byte stream, and a [Listener] accepts them. On the wire
// the stream is librdmacm's rsockets protocol, so the peer may be a C program.
// [Dialer.HTTPDialer] and [Dialer.GRPCDialer] plug streams into HTTP and gRPC.
//
// Two settings help a service to move from TCP. With [Dialer.PlainTCP] or
// [ListenConfig.PlainTCP], the peer may speak only TCP, and the Conn is then a plain
// connection. With [Dialer.Upgrade] and [ListenConfig.Upgrade], a stream that was dialed
// through NAT or a proxy moves to the adapters.
//
// Unlike a TCP connection, a stream ends with its process. So [Conn.Close] waits until
// the peer has what was written, and a program has to call it before it exits.
//
// # Endpoints
//
// An [Endpoint] is for protocols that want messages, or that read and write the
// peer's memory directly. [Dialer.DialEndpoint] opens one, as an [EndpointConfig]
// says. [ListenConfig.ListenEndpoint] returns an [EndpointListener], which yields
// an [EndpointRequest] for each peer. [EndpointLimits] say what the device granted.
//
// An endpoint's operations can be called one at a time, or posted in batches as
// [Work], each of which names an [Op] and ends in a [Completion]. A [Region] is
// memory that has been registered for repeated use. An [Exposure] is memory that
// the peer may access, with given [Rights], by way of a [Remote]. Endpoints that
// share a [Domain] share their regions and exposures. With an [EndpointSet], one
// goroutine waits on many endpoints, and gets an [EndpointEvent] for each that is ready.
//
// # Datagrams
//
// [ListenPacket] and [DialPacket] give a [PacketConn], on InfiniBand and RoCE. It
// sends unreliable datagrams to a [PacketAddr], and notices when a peer restarts.
// A [PacketConfig] holds its settings, including the [ConnectPolicy]. [PeerInfo]
// describes a peer, and the [PacketMode] in which it is reached. A [PeerEvent]
// reports a change to a peer, of some [PeerEventKind].
//
// # Paths
//
// By default, routing chooses the path of a connection. A [PathSource], such as
// those of package pathsel, chooses instead: it answers a [PathRequest] with a
// [PathPlan], which may put one stream on several paths. [PathInfo], [PathState]
// and [PathEvent] describe those paths. [Advertise] says what a listener tells
// peers that look for paths to it.
//
// # Errors
//
// One setting, FailureTimeout, bounds the time that it takes to notice a dead
// peer, whether the connection is being opened, is idle or is busy. A peer that
// reads slowly, or not at all, is not dead.
//
// Every error but [io.EOF] is a [*net.OpError]. In it, [errors.Is] finds this
// package's errors, such as [ErrNoDevice], [ErrUnreachable], [ErrNoListener] and
// [ErrPeerLost], and their counterparts in package syscall. [errors.As] finds the
// details: an [AttemptsError] with each [Attempt], a [StageError], a [RejectError],
// a [SizeError] or a [MemoryLimitError].
//
// io.EOF means only that the peer ended the stream in an orderly way. An error of
// the reader or writer given to ReadFrom or WriteTo is returned unwrapped.
//
// # Monitoring
//
// [Info] says which path and settings a connection got, and why. [Stats],
// [EndpointStats] and [PacketStats] count one connection's traffic, and
// [ReadProcessStats] returns the [ProcessStats] of all streams and endpoints.
// [ReadProviderStats] divides them into [ProviderStats]. [Sockets] lists each open
// connection and listener as a [Socket], with its [SocketKind] and [SocketState].
//
// A [Trace] has hooks for each [Step] of connecting, which is one [Stage] of one
// attempt, and for later events. [SlogTrace] makes a Trace that logs them.
package conn
