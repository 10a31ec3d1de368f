package qos

import (
	"fmt"
	"strconv"
)

// A NUMANode is a group of this host's processors, with the memory and the adapters that
// are attached to them. The zero value is an unknown node, and not node 0.
type NUMANode struct{ plusOne uint }

// NewNUMANode returns the node that the system numbers n. If n is negative, as Linux
// reports it for a device that is on no node, the node is unknown.
func NewNUMANode(n int) NUMANode {
	if n < 0 {
		return NUMANode{}
	}
	return NUMANode{uint(n) + 1}
}

// Known reports whether n is a node, and not the zero value.
func (n NUMANode) Known() bool { return n.plusOne != 0 }

// Number returns the node's number, or -1 if it is unknown.
func (n NUMANode) Number() int { return int(n.plusOne - 1) }

// String returns the node's number, or "unknown".
func (n NUMANode) String() string {
	if !n.Known() {
		return Unknown.String()
	}
	return strconv.Itoa(n.Number())
}

// MarshalText implements [encoding.TextMarshaler].
func (n NUMANode) MarshalText() ([]byte, error) { return []byte(n.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (n *NUMANode) UnmarshalText(text []byte) error { return unmarshal(n, text, parseNUMANode) }

func parseNUMANode(s string) (NUMANode, error) {
	if s == Unknown.String() {
		return NUMANode{}, nil
	}
	n, err := strconv.Atoi(s)
	if err != nil || n < 0 {
		return NUMANode{}, fmt.Errorf("qos: bad NUMA node %.64q: want a number from 0", s)
	}
	return NewNUMANode(n), nil
}
