package rdmacore

// cmQuirks are the ways in which iWARP drivers differ in their connection events.
// Linux passes on whatever a driver puts there, and the drivers do not agree.
type cmQuirks struct {
	refusals refusalStyle
	// connectsInCall: siw makes its TCP connection inside rdma_connect. The other
	// drivers return from it at once, unless the port mapper holds the call.
	connectsInCall bool
	// requestLacksDepths: a request has the device's limits, or zero, in place of the
	// peer's read depths.
	requestLacksDepths bool
	// openLacksDepths: the event that opens a connection has no read depths.
	openLacksDepths bool
	// openSwapsDepths: that event has them the other way round from siw's.
	openSwapsDepths bool
}

// A refusalStyle says what a driver means by the two error numbers that Linux
// reports as a rejection.
type refusalStyle uint8

const (
	// ECONNREFUSED is an MPA rejection, and ECONNRESET is TCP's reset or close.
	resetIsClosedPort refusalStyle = iota
	// As resetIsClosedPort, but ECONNRESET is also every other failure.
	resetIsAnyFailure
	// ECONNRESET is an MPA rejection, or a close in place of the reply. ECONNREFUSED
	// is a reply that asks for what the driver lacks.
	resetIsRejection
	// As resetIsRejection, but ECONNRESET is also a closed port.
	resetIsRejectionOrClosedPort
)

func cmQuirksOf(d driver) cmQuirks {
	switch d {
	case driverSIW: // siw_proc_mpareply, siw_connect
		return cmQuirks{refusals: resetIsRejection, connectsInCall: true}
	case driverERDMA: // erdma_proc_mpareply, erdma_cm_upcall
		return cmQuirks{refusals: resetIsRejectionOrClosedPort, requestLacksDepths: true, openLacksDepths: true}
	case driverIRDMA: // irdma_event_connect_error, irdma_send_cm_event
		return cmQuirks{refusals: resetIsAnyFailure, requestLacksDepths: true}
	case driverCXGB4: // status2errno, connect_reply_upcall, established_upcall
		return cmQuirks{openSwapsDepths: true}
	}
	return cmQuirks{} // as qedr: qed_iwarp_mpa_complete, qed_iwarp_tcp_connect_unsuccessful
}

// flowLabelChoosesPath reports whether a RoCE driver derives the UDP source port from
// the flow label. Switches choose among equal paths by that port.
func flowLabelChoosesPath(d driver) bool {
	return d != driverBnxtRE && d != driverQEDR && d != driverMLX4
}
