package qos

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// ParseLatency reads a duration that is not negative. It accepts what
// [time.ParseDuration] does, and also a space before the unit or a longer name for it:
// "20us", "20 µs", "1.5 msec".
func ParseLatency(s string) (time.Duration, error) {
	shorten := strings.NewReplacer(
		"nanoseconds", "ns", "nanosecond", "ns", "microseconds", "us", "microsecond", "us",
		"milliseconds", "ms", "millisecond", "ms", "seconds", "s", "second", "s", "secs", "s", "sec", "s",
		"nanos", "ns", "micros", "us", "millis", "ms")
	text := strings.ToLower(plainText(s))
	if len(s) <= maxValueText {
		number, unit, spaced := strings.Cut(text, " ")
		if spaced && !strings.ContainsAny(unit, "0123456789") {
			text = number + strings.TrimSpace(unit)
		}
		d, err := time.ParseDuration(shorten.Replace(text))
		if err == nil && d >= 0 {
			return d, nil
		}
	}
	units := []string{"microseconds", "milliseconds", "usec", "msec"}
	return 0, fmt.Errorf("qos: bad latency %.64q: %s", s,
		unitHint(text, units, "want a number and a unit, such as 20us or 1.5ms"))
}

func parseMTU(s string) (int, error) {
	digits := strings.TrimRight(s, "BbKkIiYyTtEeSs ")
	n, err := strconv.ParseUint(digits, 10, strconv.IntSize-1)
	if err == nil {
		switch strings.ToLower(strings.TrimSpace(s[len(digits):])) {
		case "", "b", "bytes":
			return int(n), nil
		case "k", "kb", "kib":
			if n < 1024 {
				return int(n) * 1024, nil
			}
		}
	}
	return 0, fmt.Errorf("qos: bad MTU %.64q: want a number of bytes, such as 4096, or up to 1023k", s)
}

func parseBool(s string) (bool, error) {
	switch strings.ToLower(s) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("qos: bad value %.64q: want true or false", s)
}

// parseGoal reads the name of a goal, or of the requirement that limits the same figure.
func parseGoal(s string) (Goal, error) {
	switch foldName(plainText(s)) {
	case "automatic":
		return Automatic, nil
	case "lat", "rtt", "lowlatency":
		return Latency, nil
	case "bw", "throughput":
		return Bandwidth, nil
	case "numa", "near", "local":
		return 0, fmt.Errorf("qos: unknown goal %.64q: name the node, as in prefer-numa=0", s)
	}
	return byName("goal", MTU)(s)
}

// parseNearNode reads a NUMA node, with or without the "node" of its name in sysfs.
func parseNearNode(s string) (NUMANode, error) {
	return parseNUMANode(strings.TrimSpace(strings.TrimPrefix(strings.ToLower(s), "node")))
}

// ParseDomains reads names in any case with commas, spaces, "+", "|" or " and " between
// them. "none" is the empty set.
//
// Any name may be the kind of an operator's label, so it takes the paths to tell that one is
// misspelt. Package pathsel does that, and reads "nic" as [Device] where no label has that kind.
func ParseDomains(s string) (Domains, error) {
	words := strings.Fields(strings.ToLower(plainText(s)))
	var names []string
	for i, word := range words {
		switch {
		case i == 0:
		case isConjunction(word) && i < len(words)-1:
			continue
		case isConjunction(word), slices.Contains([]string{"or", "not", "no", "but", "with", "without"}, word):
			return "", fmt.Errorf("qos: stray word %q in %.64q: want kinds of failure domain, "+
				"such as port,switch, each of which is to be survived", word, s)
		}
		names = append(names, word)
	}
	set := Domains(strings.Join(names, ","))
	if err := set.Validate(); err != nil {
		return "", err
	}
	return set.And(), nil
}

func isConjunction(word string) bool {
	return strings.EqualFold(word, "and") || word == "&" || word == "&&"
}
