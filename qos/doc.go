// Package qos holds the values with which a program says what it needs from a
// network, and learns what the network offers.
//
//   - [Requirements] are limits and preferences, for package pathsel.
//   - A [Class] tells switches how to treat a connection's packets.
//   - A [Rate] is a bandwidth, and a [Figure] is a value together with its [Source].
//   - [Domains], [Component] and [Label] describe failure domains: things, such as a
//     port or a rack, whose failure takes down every path that depends on them.
//   - [Timers] are the timeouts and retry counts behind a failure timeout.
//
// Most of them have a text form, for flags and configuration files. The parsers take pasted
// text, with its non-breaking spaces and the like. The package does no I/O,
// and has no locks or goroutines.
package qos
