// Package upgrade ties a stream that was opened over TCP to a second one that replaces it,
// before either reaches an application.
//
// # Terms
//
// The dialer asks for an upgrade in the handshake of the first connection. The listener
// answers with an offer: its adapters' addresses, and a random token. It then holds that
// connection back from Accept. The dialer claims the offer by dialing one of the addresses
// with the token. It commits either that stream or the first connection, and the token
// is then used up. docs/wire.md has the formats.
//
// # Files
//
//   - wire.go encodes and parses the request, the offer and the claim.
//   - table.go holds a listener's open offers.
//
// Table.mu guards the offers, and no other lock is taken under it. The package starts no
// goroutines.
package upgrade
