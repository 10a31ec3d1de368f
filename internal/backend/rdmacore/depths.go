package rdmacore

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file reads the peer's read depths from connection events.

// requestParams returns what a dialer sent, from the event of its request. Where the
// driver withholds the depths, they are the most that this device could agree to.
func requestParams(e event, q cmQuirks, limits *ffi.DeviceAttr) verbs.Params {
	p := verbs.Params{PrivateData: e.data, InitiatorDepth: e.responderDepth, ResponderDepth: e.initiatorDepth}
	if q.requestLacksDepths {
		p.InitiatorDepth = min(int(limits.MaxResponder), maxReadDepth)
		p.ResponderDepth = min(int(limits.MaxInitiator), maxReadDepth)
	}
	return p
}

// answerParams returns what the peer agreed to, from the event that answers this end's
// request or, on iWARP, its acceptance. sent is what this end sent.
func answerParams(e event, iwarp bool, q cmQuirks, sent verbs.Params) verbs.Params {
	p := verbs.Params{PrivateData: e.data}
	switch {
	case q.openLacksDepths:
		p.InitiatorDepth, p.ResponderDepth = sent.ResponderDepth, sent.InitiatorDepth
	case iwarp && !q.openSwapsDepths: // the event has the depths from the peer's point of view
		p.InitiatorDepth, p.ResponderDepth = e.initiatorDepth, e.responderDepth
	default: // the event has them from this end's
		p.InitiatorDepth, p.ResponderDepth = e.responderDepth, e.initiatorDepth
	}
	return p
}
