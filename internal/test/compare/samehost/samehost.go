//go:build linux

// Package samehost has what the programs that measure shared memory have in common: the
// connections that they compare, and the way in which one process drives another.
//
// network.go listens and dials, and calls.go times calls. samehost.go starts a client process
// and has it run a test. The package has no locks and no goroutines.
package samehost

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime/pprof"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/command/bench"
)

// ProfileEnv is the variable that asks a process for a processor profile. The file's name
// begins with its value.
const ProfileEnv = "COMPARE_PROFILE"

// samplesFD is where a client writes its samples. Its standard output stays free for notes.
const samplesFD = 3

// A Client is a process that calls [RunTurns].
type Client struct {
	cmd     *exec.Cmd
	in      io.Closer
	out     io.Closer
	turns   *gob.Encoder
	samples *gob.Decoder
}

// Start starts cmd, and waits until it is ready for its first turn.
func Start(cmd *exec.Cmd) (*Client, error) {
	out, theirs, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stdout, os.Stderr, []*os.File{theirs}
	in, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	theirs.Close()
	c := &Client{cmd, in, out, gob.NewEncoder(in), gob.NewDecoder(out)}
	if err == nil {
		err = c.samples.Decode(new(bench.Sample))
	}
	if err != nil {
		out.Close()
		return nil, fmt.Errorf("%v did not start: %w", cmd, err)
	}
	return c, nil
}

// Test has the client run its test for about d.
func (c *Client) Test(d time.Duration) (s bench.Sample, err error) {
	if err := c.turns.Encode(d); err != nil {
		return s, err
	}
	err = c.samples.Decode(&s)
	return s, err
}

// Close ends the client.
func (c *Client) Close() error {
	return errors.Join(c.in.Close(), c.cmd.Wait(), c.out.Close())
}

// RunTurns runs test whenever the process that called [Start] asks, until that one calls Close.
func RunTurns(test bench.Test) error {
	syscall.CloseOnExec(samplesFD)
	turns, samples := gob.NewDecoder(os.Stdin), gob.NewEncoder(os.NewFile(samplesFD, "samples"))
	var sample bench.Sample // the first is empty, and says that the client is ready
	for {
		if err := samples.Encode(sample); err != nil {
			return err
		}
		var d time.Duration
		err := turns.Decode(&d)
		if err == io.EOF {
			return nil
		}
		if err == nil {
			sample, err = test(d)
		}
		if err != nil {
			return err
		}
	}
}

// StartProfile starts the profile of this end, if [ProfileEnv] asks for one.
// [pprof.StopCPUProfile] ends it.
func StartProfile(end string) error {
	prefix := os.Getenv(ProfileEnv)
	if prefix == "" {
		return nil
	}
	f, err := os.Create(prefix + "." + end + ".prof")
	if err != nil {
		return err
	}
	return pprof.StartCPUProfile(f)
}
