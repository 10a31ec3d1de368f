//go:build lab

package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"strconv"
	"syscall"
)

// finished is the last line that an end sends.
const finished = "finished"

// A control is the channel to the other end that keeps the two in step.
type control struct {
	out   *os.File
	lines chan string
}

func openControl() *control {
	c := &control{out: os.NewFile(4, "to the other end"), lines: make(chan string, 1)}
	go c.read(os.NewFile(3, "from the other end"))
	return c
}

// read ends this process if the other end exits early, so that a failure at one
// end does not leave the other waiting.
func (c *control) read(in *os.File) {
	scanner := bufio.NewScanner(in)
	for scanner.Scan() {
		c.lines <- scanner.Text()
		if scanner.Text() == finished {
			return
		}
	}
	log.Fatal("the other end has failed")
}

func (c *control) send(line string) {
	_, err := fmt.Fprintln(c.out, line)
	check(err)
}

func (c *control) expect(line string) { equal("the other end's step", <-c.lines, line) }

// meet returns once both ends have reached the named step.
func (c *control) meet(step string) {
	c.send(step)
	c.expect(step)
}

// agree reports whether both ends passed true.
func (c *control) agree(ours bool) bool {
	c.send(strconv.FormatBool(ours))
	theirs := must(strconv.ParseBool(<-c.lines))
	return ours && theirs
}

func (c *control) finish() { c.meet(finished) }

// restart replaces this process with a new one, which closes its sockets without
// a word to the peer. The other end must send nothing until it hears from the new
// process, since this one might consume the line.
func restart() {
	program := must(os.Executable())
	check(syscall.Exec(program, append(os.Args, "-restarted"), os.Environ()))
}

// ask has the test do something, and returns a channel that is closed when it has.
func ask(request string) <-chan struct{} {
	fmt.Println("request:", request)
	return background(func() {
		var answer string
		must(fmt.Scanln(&answer))
	})
}
