package softiwarp

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestFramesOnTheWire(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{MaxFPDU: 128}, verbs.ListenConfig{}), true)
	e := conformance.Drive(t, q)
	data := conformance.Pattern(1, 150)
	e.Post(
		verbs.SendWR{Op: verbs.OpWrite, Segments: segs(data[:1], data[1:]), RemoteKey: 5, RemoteAddr: 1000},
		verbs.SendWR{Op: verbs.OpSend, Segments: segs(data)},
		verbs.SendWR{Op: verbs.OpSend},
		verbs.SendWR{Op: verbs.OpWrite, RemoteAddr: 77},
		verbs.SendWR{Op: verbs.OpRead, Segments: segs(make([]byte, 9)), RemoteKey: 6, RemoteAddr: 2000},
		verbs.SendWR{Op: verbs.OpFlush},
	)
	p.expect(slices.Concat(
		tagged(taggedMore, opWrite, 5, 1000, data[:104]), tagged(taggedLast, opWrite, 5, 1104, data[104:]),
		untagged(untaggedMore, opSend, 0, 0, 1, 0, data[:104]), untagged(untaggedLast, opSend, 0, 0, 1, 104, data[104:]),
		send(2, nil),
		write(1, 0, nil), // never key 0, which Chelsio refuses
		untagged(untaggedLast, opRead, 0, 1, 1, 0, slices.Concat(be32(1), be64(0), be32(9), be32(6), be64(2000))),
		untagged(untaggedLast, opRead, 0, 1, 2, 0, slices.Concat(be32(1), be64(0), be32(0), be32(1), be64(0))),
	))
}

func TestRevokeEndsAResponseInProgress(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		c.DisableCRC = true
		l := listen(t, c, verbs.ListenConfig{})
		for _, crc := range []bool{true, false} {
			p, q := openRaw(t, l, crc)
			e := conformance.Drive(t, q)
			r := e.Register(make([]byte, overSocketBuffers), verbs.RemoteRead)
			p.transmit(read(1, r.RemoteKey, r.Addr, overSocketBuffers))
			s := p.segment()
			require.NoError(t, r.Close())
			copy(r.Buf, bytes.Repeat([]byte{0xff}, overSocketBuffers))
			for ; s[1] == opResponse; s = p.segment() {
				require.Equal(t, len(s)-14, bytes.Count(s[14:], []byte{0}), "bytes from after the revoke")
			}
			require.Equal(t, terminate(0x0100)[2:22], s[:20])
			require.ErrorIs(t, e.Failure(), verbs.ErrAccess)
		}
	})
}
