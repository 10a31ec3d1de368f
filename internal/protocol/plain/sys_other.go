//go:build !linux

package plain

const hasTCPState = false

func readTCPState(uintptr) (tcpState, error) { return tcpState{}, errNoAcks }
func readUnread(uintptr) int64               { return 0 }
func retransmitSooner(uintptr)               {}
