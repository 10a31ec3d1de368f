//go:build !race

package udplink

func synchronize() {}
