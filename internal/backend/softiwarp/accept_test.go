package softiwarp

import (
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestResponder(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	emptyResponse := tagged(taggedLast, opResponse, peerSink, 0, nil)
	for name, c := range map[string]struct {
		request, reply, rtr, answer []byte
		ord, ird                    int
		sends                       uint32
	}{
		"Revision1":      {request: handshake("Req", 0, 1), reply: handshake("Rep", withCRC, 1), ord: 2, ird: 2},
		"PlainRevision2": {request: handshake("Req", 0, 2), reply: handshake("Rep", withCRC, 2), ord: 2, ird: 2},
		"LikeSIW":        {request: handshake("Req", enhanced, 2, be16(0), be16(1)), reply: enhancedWith("Rep", 1, 0), ird: 1},
		"Unnegotiated":   {request: enhancedWith("Req", 0x3fff, 0x3fff), reply: enhancedWith("Rep", 0x3fff, 0x3fff), ord: 2, ird: 2},
		"WriteRTR": {
			request: enhancedWith("Req", peerToPeer|9, writeRTR|readRTR|9), reply: enhancedWith("Rep", peerToPeer|2, writeRTR|2),
			rtr: write(1, 0, nil), ord: 2, ird: 2,
		},
		"ReadRTR": {
			request: enhancedWith("Req", peerToPeer, readRTR), reply: enhancedWith("Rep", peerToPeer|1, readRTR),
			rtr: read(1, 1, 0, 0), answer: emptyResponse, ird: 1,
		},
		"SendRTR": {
			request: enhancedWith("Req", peerToPeer|sendRTR, 0), reply: enhancedWith("Rep", peerToPeer|sendRTR, 0),
			rtr: send(1, nil), sends: 1,
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			for _, b := range slices.Concat(c.request, c.rtr) {
				p.transmit([]byte{b})
			}
			q, err := acceptOne(t, l, conformance.Config())
			require.NoError(t, err)
			p.expect(slices.Concat(c.reply, c.answer))
			require.Equal(t, [2]int{c.ord, c.ird}, [2]int{q.Info().InitiatorDepth, q.Info().ResponderDepth})
			exchange(t, p, conformance.Drive(t, q), c.sends+1, 1)
		})
	}
}

func TestAcceptWaitsForTheFirstFrame(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for name, c := range map[string]struct {
		first  []byte
		hangUp bool
		want   error
	}{
		"Silence":   {want: verbs.ErrUnreachable},
		"HangUp":    {first: small, hangUp: true, want: verbs.ErrDisconnected},
		"Terminate": {first: terminate(0x2007), want: verbs.ErrProtocol},
		"BadCRC":    {first: damage(write(1, 0, nil), -1), want: verbs.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			p.transmit(defaultRequest, c.first)
			if c.hangUp {
				require.NoError(t, p.CloseWrite())
			}
			cfg := conformance.Config()
			if name == "Silence" {
				cfg.FailureTimeout = 50 * time.Millisecond
			}
			_, err := acceptOne(t, l, cfg)
			require.ErrorIs(t, err, c.want)
			_, err = io.ReadAll(p)
			require.NoError(t, err)
		})
	}
}
