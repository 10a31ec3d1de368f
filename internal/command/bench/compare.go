package bench

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// A Measurement is one thing to measure, on several contenders.
type Measurement struct {
	Name string
	// Size is the bytes in one operation.
	Size int
	// The first of the Contenders is the baseline.
	Contenders []Contender
}

// A Contender is one side of a comparison.
type Contender struct {
	Name string
	Test Test
}

// A Comparison is the outcome of a Measurement. Its JSON is part of what the
// command promises to keep.
type Comparison struct {
	Name    string   `json:"name"`
	Size    int      `json:"size_bytes"`
	Results []Result `json:"results"`

	samples [][]Sample // by contender and round
}

// Title returns the name and the size.
func (c Comparison) Title() string {
	if c.Size == 0 {
		return c.Name
	}
	return c.Name + ", " + SizeName(c.Size)
}

// Against returns c with ratios to the contender with the given index.
func (c Comparison) Against(baseline int) Comparison {
	c.Results = slices.Clone(c.Results)
	for i, r := range c.Results {
		c.Results[i] = summarise(r.Name, c.samples[i], c.samples[baseline])
	}
	return c
}

// A Result holds the medians of one contender's rounds.
type Result struct {
	Name                string  `json:"name"`
	OperationsPerSecond float64 `json:"operations_per_second"`
	BytesPerSecond      float64 `json:"bytes_per_second"`
	// Speed is the rate divided by the baseline's in the same round.
	Speed float64 `json:"speed_ratio"`
	// Spread is the interquartile range of the rates, divided by their median.
	Spread float64 `json:"spread"`
	// Cores is how many processors the two ends kept busy.
	Cores   float64  `json:"cores"`
	Latency *Latency `json:"latency,omitempty"`
	// CPU is the processor time of both ends for one operation.
	CPU time.Duration `json:"cpu_ns"`
	// CPURatio is that divided by the baseline's in the same round. It is zero if the
	// system's clock was too coarse to show the baseline's in any round.
	CPURatio float64 `json:"cpu_ratio"`
}

// Latency holds the percentiles of single operations, over all rounds.
type Latency struct {
	P50  time.Duration `json:"p50_ns"`
	P90  time.Duration `json:"p90_ns"`
	P99  time.Duration `json:"p99_ns"`
	P999 time.Duration `json:"p999_ns"`
}

// A Schedule says how long to measure.
type Schedule struct {
	Rounds int
	// Each is the time of one test in one round.
	Each time.Duration
	// Progress, if not nil, is called before each test.
	Progress func(done, total int, next string)
}

// Compare runs every test once to warm up, and then once in each round. The
// contenders take turns going first, so that drift favours none.
func (s Schedule) Compare(ctx context.Context, measurements []Measurement) ([]Comparison, error) {
	samples := make([][][]Sample, len(measurements)) // by measurement, contender and round
	total, done := 0, 0
	for i, m := range measurements {
		samples[i] = make([][]Sample, len(m.Contenders))
		total += len(m.Contenders) * (1 + s.Rounds)
	}
	for round := range 1 + s.Rounds {
		for i, m := range measurements {
			for turn := range m.Contenders {
				j := (turn + round) % len(m.Contenders)
				name := m.Name + ", " + m.Contenders[j].Name
				if s.Progress != nil {
					s.Progress(done, total, name)
				}
				sample, err := m.Contenders[j].Test(s.Each)
				done++
				if ctx.Err() != nil {
					return nil, ctx.Err()
				}
				if err != nil {
					return nil, fmt.Errorf("%s: %w", name, err)
				}
				if round > 0 {
					samples[i][j] = append(samples[i][j], sample)
				}
			}
		}
	}
	comparisons := make([]Comparison, len(measurements))
	for i, m := range measurements {
		comparisons[i] = Comparison{Name: m.Name, Size: m.Size, samples: samples[i]}
		for j, c := range m.Contenders {
			comparisons[i].Results = append(comparisons[i].Results, summarise(c.Name, samples[i][j], samples[i][0]))
		}
	}
	return comparisons, nil
}

func (s Sample) rate() float64 { return float64(s.Operations) / (s.Elapsed - s.Paused).Seconds() }

// cpuEach returns the nanoseconds of processor time for one operation.
func (s Sample) cpuEach() float64 { return float64(s.CPU) / float64(max(s.Operations, 1)) }

func summarise(name string, rounds, baseline []Sample) Result {
	var rates, throughputs, speeds, cores, cpus, cpuRatios []float64
	var latencies []time.Duration
	for i, s := range rounds {
		rates = append(rates, s.rate())
		throughputs = append(throughputs, float64(s.Bytes)/s.Elapsed.Seconds())
		speeds = append(speeds, s.rate()/baseline[i].rate())
		cores = append(cores, s.CPU.Seconds()/s.Elapsed.Seconds())
		cpus = append(cpus, s.cpuEach())
		if baseline[i].CPU > 0 {
			cpuRatios = append(cpuRatios, s.cpuEach()/baseline[i].cpuEach())
		}
		latencies = append(latencies, s.Latencies...)
	}
	r := Result{
		Name:                name,
		OperationsPerSecond: Quantile(rates, 0.5),
		BytesPerSecond:      Quantile(throughputs, 0.5),
		Speed:               Quantile(speeds, 0.5),
		Cores:               Quantile(cores, 0.5),
		CPU:                 time.Duration(Quantile(cpus, 0.5)),
	}
	if len(cpuRatios) > 0 {
		r.CPURatio = Quantile(cpuRatios, 0.5)
	}
	r.Spread = (Quantile(rates, 0.75) - Quantile(rates, 0.25)) / r.OperationsPerSecond
	if len(latencies) > 0 {
		r.Latency = &Latency{
			P50: Quantile(latencies, 0.5), P90: Quantile(latencies, 0.9),
			P99: Quantile(latencies, 0.99), P999: Quantile(latencies, 0.999),
		}
	}
	return r
}

// Quantile sorts values, and returns their quantile q, from 0 to 1. It interpolates
// between neighbours.
func Quantile[T float64 | time.Duration](values []T, q float64) T {
	slices.Sort(values)
	at := q * float64(len(values)-1)
	i := int(at)
	low, high := values[i], values[min(i+1, len(values)-1)]
	return low + T(float64(high-low)*(at-float64(i)))
}
