package bench

import (
	"io"
	"net"
	"time"
)

// RoundTrip returns the test that sends size bytes on c and waits for them to
// come back, again and again.
func RoundTrip(c net.Conn, size int) Test { return roundTrip(c, size, (*Sample).TimeEach) }

// PacedRoundTrip is like RoundTrip, but it starts only one in each interval.
func PacedRoundTrip(c net.Conn, size int, interval time.Duration) Test {
	return roundTrip(c, size, func(s *Sample, d time.Duration, op func() error) error {
		return s.timePaced(d, interval, op)
	})
}

func roundTrip(c net.Conn, size int, repeat func(*Sample, time.Duration, func() error) error) Test {
	block := make([]byte, size)
	exchange := func() error {
		_, err := c.Write(block)
		if err == nil {
			_, err = io.ReadFull(c, block)
		}
		return err
	}
	return func(d time.Duration) (Sample, error) {
		return streamTest(c, kindEcho, block, exchange, func(s *Sample) error { return repeat(s, d, exchange) })
	}
}

// Bulk returns the test that writes blocks of size bytes on c as fast as it can,
// until the server has read them all.
func Bulk(c net.Conn, size int) Test {
	block := make([]byte, size)
	write := func() error {
		_, err := c.Write(block)
		return err
	}
	return func(d time.Duration) (Sample, error) {
		return streamTest(c, kindSink, block, write, func(s *Sample) error { return s.Repeat(d, write) })
	}
}

// streamTest runs one test. It sends the request and calls run, which repeats step. It then
// calls step once more for the last block, and reads the server's processor time.
func streamTest(c net.Conn, k kind, block []byte, step func() error, run func(*Sample) error) (Sample, error) {
	block[0] = 0
	if err := writeRequest(c, k, len(block)); err != nil {
		return Sample{}, err
	}
	return Measure(func(s *Sample) error {
		if err := run(s); err != nil {
			return err
		}
		block[0] = lastBlock
		if err := step(); err != nil {
			return err
		}
		s.Operations++
		s.Bytes = s.Operations * int64(len(block))
		var err error
		s.CPU, err = readDuration(c)
		return err
	})
}
