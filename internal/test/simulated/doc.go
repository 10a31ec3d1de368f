// Package simulated tests package conn on a simulated fabric, in virtual time.
// It holds only tests. The flag -scale multiplies their seeds and phases.
package simulated
