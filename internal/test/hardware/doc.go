// Package hardware is the suite that an owner of RDMA adapters runs between two
// addresses, with the script "run" in this directory. docs/hardware.md says how.
//
// It is a test binary, built with the tag hardware, because the suites that it
// shares with the other back ends are tests. The process that prints the report
// touches no device. It starts an agent for each address, and gives those tasks.
package hardware
