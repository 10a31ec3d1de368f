// Package rollout moves a service under load from package net to package conn and
// back, one process at a time, and checks that no request fails. Its tests need root,
// nftables and curl, but no guest:
//
//	internal/test/lab/run -n 0 ./internal/test/rollout
//
// Two servers, each in a network namespace, stand behind one address that DNAT spreads
// over both, as a Kubernetes Service does. Two client processes, curl and a health check
// reach that address over a simulated link. The servers and clients are this test
// program in other roles. No client ever sends a request twice.
//
// Where a real rollout sleeps, the tests wait for a round: a time in which every worker
// of every client begins and finishes a request. So they do not depend on the machine's speed.
package rollout
