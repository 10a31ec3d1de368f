package qos

import (
	"fmt"
	"time"
)

// A Source says where a figure came from.
type Source uint8

// The sources of a figure.
const (
	Unknown    Source = iota // there is no figure; it satisfies no requirement
	Configured               // an operator stated it
	Reported                 // the system or the fabric reported it
	Measured                 // a probe measured it
)

// A Figure is a property of a path, such as its bandwidth, and where the value came from.
type Figure[T bool | int | Rate | time.Duration] struct {
	Value  T
	Source Source
}

// Known reports whether the figure has a source. If not, Value is meaningless.
func (f Figure[T]) Known() bool { return f.Source != Unknown }

// String returns text such as "25Gbps (reported)", or "unknown".
func (f Figure[T]) String() string {
	if !f.Known() {
		return Unknown.String()
	}
	return fmt.Sprintf("%v (%v)", f.Value, f.Source)
}

// String returns "unknown", "configured", "reported" or "measured".
func (s Source) String() string { return nameOf(s, "unknown", "configured", "reported", "measured") }

// MarshalText implements [encoding.TextMarshaler].
func (s Source) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (s *Source) UnmarshalText(text []byte) error {
	return unmarshal(s, text, byName("source", Measured))
}
