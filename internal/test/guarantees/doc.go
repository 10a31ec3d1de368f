// Package guarantees tests that what package pathsel grants is true, and that what it
// refuses cannot be had. It builds seeded random networks, on the simulated fabric and
// as network namespaces, and uses only the public API.
//
// The tests do not believe what a path says of itself. They find its route by sending
// on it and reading the links' counters, and they cut the components that they built,
// whether or not any path lists them.
package guarantees
