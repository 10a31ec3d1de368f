package softiwarp

import "github.com/rdmaconn/rdmaconn/internal/wire/mpa"

// noticesRTR is the choice of ready-to-receive messages by which a responder says that
// it answers notices. The initiator then knows how soon it will notice a dead peer,
// without waiting for the answer. The first release chose a Send alone.
const noticesRTR = mpa.SendRTR | mpa.ReadRTR

// chooseRTR picks among the ready-to-receive messages that the initiator offered.
// If all three are offered it leaves out Write. siw never does, so another rdmaconn peer
// can tell that it need not send startup probes. If none is offered, RFC 6581 has
// the responder name one that it supports.
func chooseRTR(offered mpa.RTR) mpa.RTR {
	switch {
	case offered == mpa.AnyRTR:
		return noticesRTR
	case offered == mpa.SendRTR:
		return mpa.SendRTR
	case offered&mpa.WriteRTR == 0 && offered != 0:
		return mpa.ReadRTR
	}
	return mpa.WriteRTR
}
