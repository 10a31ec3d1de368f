// Package compat checks the working tree against each release, which it builds
// from git's history. Its tests need git and the lab, but no guest and no network:
//
//	internal/test/lab/run -n 0 ./internal/test/compat
//
// A program written against a release keeps working. The tests compare the API, the
// command's flags and its JSON, and build the release's examples. They read what to
// expect from the release itself, so no file in the working tree can hide a change.
//
// A release works as a peer of every later one. The tests build the program in the
// directory peer with a release and with the working tree, and run the two against
// each other in both roles. Most extensions fall back silently if a peer lacks them,
// so each scenario also checks an effect that only the extension has.
//
// The list of releases is in releases_test.go.
package compat
