// Package sealed keeps other modules from implementing a public interface, so
// that the interface can gain methods.
package sealed

// Interface is embedded in a public interface to seal it.
type Interface interface{ sealed() }

// Seal is embedded in a type of this module to implement [Interface].
type Seal struct{}

func (Seal) sealed() {}
