//go:build lab

package main

import (
	"bytes"
	"errors"
	"log"
	"time"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func require(ok bool, format string, args ...any) {
	if !ok {
		log.Panicf(format, args...)
	}
}

func equal[T comparable](what string, got, want T) {
	require(got == want, "%s is %v, and should be %v", what, got, want)
}

func sameBytes(what string, got, want []byte) {
	require(bytes.Equal(got, want), "%s: the %d bytes that arrived are not the %d sent", what, len(got), len(want))
}

func failsWith(what string, err, want error) {
	require(errors.Is(err, want), "%s gave %v, and should give %v", what, err, want)
}

// background runs f in a goroutine, and closes the channel when f returns.
func background(f func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		f()
		close(done)
	}()
	return done
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// pollInterval is how often to look for a change that the API has no event for.
const pollInterval = 20 * time.Millisecond

func waitUntil(condition func() bool) {
	for !condition() {
		time.Sleep(pollInterval)
	}
}

// offer sends value if the channel has room, so that a hook never blocks.
func offer[T any](c chan<- T, value T) {
	select {
	case c <- value:
	default:
	}
}
