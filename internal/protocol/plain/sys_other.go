//go:build !linux

package plain

const hasTCPState = false

func readTCPState(uintptr) (tcpState, error) { return tcpState{}, errNoAcks }
func retransmitSooner(uintptr)               {}
