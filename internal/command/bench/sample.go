package bench

import "time"

// A Test runs for about d.
type Test func(d time.Duration) (Sample, error)

// A Sample is the result of one run of a Test.
type Sample struct {
	Operations, Bytes int64
	Elapsed           time.Duration
	// Paused is the part of Elapsed that the test spent waiting between operations.
	Paused time.Duration
	// CPU is the processor time of both ends.
	CPU time.Duration
	// Latencies are the times of single operations, if those were timed.
	Latencies []time.Duration
}

// maxLatencies bounds the single times that a Sample keeps.
const maxLatencies = 1 << 18

// Measure calls run to fill in a Sample. It then sets the elapsed time, and adds the
// processor time that this process used.
func Measure(run func(*Sample) error) (s Sample, err error) {
	start, cpu := time.Now(), CPUTime()
	err = run(&s)
	s.Elapsed = time.Since(start)
	s.CPU += CPUTime() - cpu
	return s, err
}

// Repeat runs op for d.
func (s *Sample) Repeat(d time.Duration, op func() error) error {
	for start := time.Now(); time.Since(start) < d; s.Operations++ {
		if err := op(); err != nil {
			return err
		}
	}
	return nil
}

// timePaced starts op once in each interval for d, and keeps the time of each.
func (s *Sample) timePaced(d, interval time.Duration, op func() error) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for start := time.Now(); time.Since(start) < d; s.Operations++ {
		pause := time.Now()
		<-ticker.C
		before := time.Now()
		if err := op(); err != nil {
			return err
		}
		s.Latencies = append(s.Latencies, time.Since(before))
		s.Paused += before.Sub(pause)
	}
	return nil
}

// TimeEach runs op for d, and keeps the time of each.
func (s *Sample) TimeEach(d time.Duration, op func() error) error {
	s.Latencies = make([]time.Duration, 0, min(maxLatencies, d/(2*time.Microsecond)))
	start := time.Now()
	for before := time.Duration(0); before < d; s.Operations++ {
		if err := op(); err != nil {
			return err
		}
		after := time.Since(start)
		if len(s.Latencies) < maxLatencies {
			s.Latencies = append(s.Latencies, after-before)
		}
		before = after
	}
	return nil
}
