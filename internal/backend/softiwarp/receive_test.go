package softiwarp

import (
	"bytes"
	"io"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// exposed is the memory of a queue pair to which a raw peer sends bad input.
type exposed struct{ rw, readOnly, writeOnly, local *verbs.Region }

const regionSize = 100_000

// A badInput is input that must end a connection with a Terminate for cause.
type badInput struct {
	name  string
	cause int
	input func(m exposed) []byte
	// reading means that a Read of eight bytes is outstanding.
	reading bool
}

var badInputs = []badInput{
	{name: "CRC", cause: 0x2002, input: func(m exposed) []byte { return damage(write(m.rw.RemoteKey, m.rw.Addr, small), -1) }},
	{name: "CRCOfLargeFrame", cause: 0x2002, input: func(exposed) []byte { return damage(send(1, large), 30_000) }},
	{name: "CRCOverDamagedKey", cause: 0x2002, input: func(m exposed) []byte { return damage(write(m.rw.RemoteKey, m.rw.Addr, large), 5) }},
	{name: "EmptyFrame", cause: 0x2003, input: func(exposed) []byte { return fpdu() }},
	{name: "ShortHeader", cause: 0x2003, input: func(exposed) []byte { return fpdu([]byte{untaggedLast, opSend}, make([]byte, 14)) }},
	{name: "ShortRead", cause: 0x2003, input: func(exposed) []byte { return untagged(untaggedLast, opRead, 0, 1, 1, 0, small) }},
	{name: "LongRead", cause: 0x2003, input: func(exposed) []byte { return untagged(untaggedLast, opRead, 0, 1, 1, 0, large) }},
	{name: "EmptyTerminate", cause: 0x2003, input: func(exposed) []byte { return untagged(untaggedLast, opTerminate, 0, 2, 1, 0, nil) }},

	{name: "WriteKey", cause: 0x1100, input: func(m exposed) []byte { return write(7, m.rw.Addr, small) }},
	{name: "LargeWriteKey", cause: 0x1100, input: func(m exposed) []byte { return write(7, m.rw.Addr, large) }},
	{name: "WriteToReadSink", cause: 0x1100, reading: true, input: func(exposed) []byte { return write(sinkSTag, 0, small) }},
	{name: "WriteBelow", cause: 0x1101, input: func(m exposed) []byte { return write(m.rw.RemoteKey, m.rw.Addr-1, small) }},
	{name: "WriteWraps", cause: 0x1101, input: func(m exposed) []byte { return write(m.rw.RemoteKey, 1<<64-4, small) }},
	{name: "LargeWriteOverruns", cause: 0x1101, input: func(m exposed) []byte {
		return write(m.rw.RemoteKey, m.rw.Addr+uint64(regionSize-len(large)+1), large)
	}},
	{name: "WriteRight", cause: 0x0102, input: func(m exposed) []byte { return write(m.readOnly.RemoteKey, m.readOnly.Addr, small) }},
	{name: "ReadKey", cause: 0x0100, input: func(m exposed) []byte { return read(1, 7, m.rw.Addr, 8) }},
	{name: "ReadOverruns", cause: 0x0101, input: func(m exposed) []byte { return read(1, m.rw.RemoteKey, m.rw.Addr+1, regionSize) }},
	{name: "ReadOf4GiB", cause: 0x0101, input: func(m exposed) []byte { return read(1, m.rw.RemoteKey, m.rw.Addr, 1<<32-1) }},
	{name: "ReadRight", cause: 0x0102, input: func(m exposed) []byte { return read(1, m.writeOnly.RemoteKey, m.writeOnly.Addr, 8) }},
	{name: "InvalidateUnknown", cause: 0x0109, input: func(exposed) []byte { return untagged(untaggedLast, opSendInvalidate, 7, 0, 1, 0, nil) }},
	{name: "InvalidateLocal", cause: 0x0109, input: func(m exposed) []byte {
		return untagged(untaggedLast, opSendInvalidate, m.local.RemoteKey, 0, 1, 0, nil)
	}},

	{name: "TaggedVersion", cause: 0x1104, input: func(exposed) []byte { return tagged(taggedLast+1, opWrite, 1, 0, nil) }},
	{name: "UntaggedVersion", cause: 0x1206, input: func(exposed) []byte { return untagged(untaggedLast-1, opSend, 0, 0, 1, 0, nil) }},
	{name: "RDMAPVersion", cause: 0x0205, input: func(exposed) []byte { return tagged(taggedLast, 0x80, 1, 0, nil) }},
	{name: "ImmediateData", cause: 0x0206, input: func(exposed) []byte { return untagged(untaggedLast, 0x48, 0, 0, 1, 0, small) }},
	{name: "TaggedSend", cause: 0x0206, input: func(exposed) []byte { return tagged(taggedLast, opSend, 1, 0, small) }},
	{name: "Queue", cause: 0x1201, input: func(exposed) []byte { return untagged(untaggedLast, opSend, 0, 1, 1, 0, small) }},
	{name: "SendSequence", cause: 0x1203, input: func(exposed) []byte { return send(2, small) }},
	{name: "ReadSequence", cause: 0x1203, input: func(exposed) []byte { return read(0, 1, 0, 0) }},
	{name: "SendOffset", cause: 0x1204, input: func(exposed) []byte {
		return slices.Concat(untagged(untaggedMore, opSend, 0, 0, 1, 0, small), untagged(untaggedLast, opSend, 0, 0, 1, 9, small))
	}},
	{name: "SendTooLong", cause: 0x1205, input: func(exposed) []byte {
		return slices.Concat(untagged(untaggedMore, opSend, 0, 0, 1, 0, large), untagged(untaggedLast, opSend, 0, 0, 1, uint32(len(large)), small[:1]))
	}},
	{name: "TooManyReads", cause: 0x0207, input: func(m exposed) []byte {
		key, addr := m.rw.RemoteKey, m.rw.Addr
		return slices.Concat(read(1, key, addr, 8), read(2, key, addr, 8), read(3, key, addr, 8))
	}},

	{name: "UnaskedResponse", cause: 0x0206, input: func(exposed) []byte { return tagged(taggedLast, opResponse, sinkSTag, 0, small) }},
	{name: "ResponseKey", cause: 0x1100, reading: true, input: func(m exposed) []byte {
		return tagged(taggedLast, opResponse, m.rw.RemoteKey, m.rw.Addr, small)
	}},
	{name: "ResponseTooLong", cause: 0x1101, reading: true, input: func(exposed) []byte { return tagged(taggedLast, opResponse, sinkSTag, 0, large) }},
	{name: "ResponseTooShort", cause: 0x1101, reading: true, input: func(exposed) []byte { return tagged(taggedLast, opResponse, sinkSTag, 0, small[:7]) }},
	{name: "ResponseOffset", cause: 0x1101, reading: true, input: func(exposed) []byte { return tagged(taggedMore, opResponse, sinkSTag, 1, small[:7]) }},
}

func TestBadInputIsTerminated(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		c.DisableCRC = true // so that the peer chooses
		l := listen(t, c, verbs.ListenConfig{})
		otherPeer, q := openRaw(t, l, true)
		for _, crc := range []bool{true, false} {
			for _, d := range badInputs {
				if crc || d.cause != 0x2002 {
					t.Run(d.name, func(t *testing.T) { testBadInput(t, l, d, crc) })
				}
			}
		}
		e := conformance.Drive(t, q)
		e.PostRecv(1, segs(make([]byte, 8))...)
		otherPeer.transmit(send(1, small))
		require.EqualValues(t, len(small), e.Received().Len)
	})
}

func testBadInput(t *testing.T, l verbs.Listener, d badInput, crc bool) {
	p, q := openRaw(t, l, crc)
	e := conformance.Drive(t, q)
	memory := make([]byte, 6*regionSize)
	expose := func(i int, access verbs.Access) *verbs.Region {
		return e.Register(memory[i*regionSize:][:regionSize], access)
	}
	m := exposed{
		expose(1, verbs.RemoteRead|verbs.RemoteWrite), expose(2, verbs.RemoteRead),
		expose(3, verbs.RemoteWrite), expose(4, verbs.LocalWrite),
	}
	e.PostRecv(1, segs(make([]byte, len(large)))...)
	if d.reading {
		e.Post(verbs.SendWR{Op: verbs.OpRead, Flags: verbs.Signaled, Segments: segs(m.local.Buf[:8]), RemoteKey: 9})
		p.segment()
	}
	// The Write after the bad input must be ignored, and the Terminate must still arrive.
	p.transmit(d.input(m), write(m.rw.RemoteKey, m.rw.Addr, large))
	p.expectTerminate(d.cause)

	want := verbs.ErrProtocol
	if d.cause>>8 == 0x01 || (d.cause>>8 == 0x11 && d.cause != 0x1104) {
		want = verbs.ErrAccess
	}
	err := e.Failure()
	require.ErrorIs(t, err, want)
	require.ErrorContains(t, err, "the peer sent ")
	require.Equal(t, len(memory), bytes.Count(memory, []byte{0}), "memory changed")
}

func TestSendWithoutReceiveIsTerminated(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	e := conformance.Drive(t, q)
	p.transmit(send(1, small))
	p.expectTerminate(0x1202)
	require.EqualError(t, e.Failure(), "protocol error: the peer sent a Send while no receive was posted: "+
		"no receive posted that fits the message (layer 1, type 2, code 2)")
}

func TestTerminateQuotesTheBadSegment(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for _, c := range []struct {
		frame               []byte
		cause, flags, quote int
	}{
		{write(7, 8, large), 0x1100, 0xc000, 14},
		{send(5, small), 0x1203, 0xc000, 18},
		{read(1, 7, 8, 9), 0x0100, 0xe000, 18 + 28},
	} {
		p, q := openRaw(t, l, true)
		conformance.Drive(t, q)
		p.transmit(c.frame)
		require.Equal(t, slices.Concat(be16(c.flags), c.frame[:2+c.quote]), p.expectTerminate(c.cause))
	}
}

func TestPeersTerminateIsReported(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for cause, want := range map[int]error{
		0x1100: verbs.ErrAccess, 0x0102: verbs.ErrAccess, 0x2002: verbs.ErrProtocol, 0x1202: verbs.ErrProtocol,
		0x0000: verbs.ErrDisconnected, 0xffff: verbs.ErrProtocol,
	} {
		p, q := openRaw(t, l, true)
		p.transmit(terminate(cause))
		err := conformance.Drive(t, q).Failure()
		require.ErrorIs(t, err, want)
		require.ErrorContains(t, err, "the peer terminated the connection")
		p.expectEnd()
	}
}

func TestEndOfTCPIsNotEOF(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		l := listen(t, c, verbs.ListenConfig{})
		for _, reset := range []bool{false, true} {
			for _, tail := range [][]byte{nil, send(2, small)[:9], send(2, large)[:30_000]} {
				p, q := openRaw(t, l, true)
				e := conformance.Drive(t, q)
				e.PostRecv(1, segs(make([]byte, 8))...)
				e.PostRecv(2, segs(make([]byte, len(large)))...)
				p.transmit(send(1, small), tail)
				require.EqualValues(t, 1, e.Received().ID)
				if reset {
					require.NoError(t, p.SetLinger(0))
				}
				p.Close()
				err := e.Failure()
				require.ErrorIs(t, err, verbs.ErrDisconnected)
				require.ErrorIs(t, err, syscall.ECONNRESET)
				require.NotErrorIs(t, err, io.EOF)
			}
		}
	})
}

func TestKindsOfSend(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	e := conformance.Drive(t, q)
	var r *verbs.Region
	for i, op := range []byte{opSend, opSendSolicited, opSendInvalidate, opSendBoth} {
		r = e.Register(make([]byte, 8), verbs.RemoteWrite)
		buf := make([]byte, 8)
		e.PostRecv(9, segs(buf[:3], nil, buf[3:])...)
		p.transmit(untagged(untaggedMore, op, r.RemoteKey, 0, uint32(i+1), 0, small[:5]),
			write(r.RemoteKey, r.Addr, small), // tagged and untagged messages may interleave
			untagged(untaggedLast, op, r.RemoteKey, 0, uint32(i+1), 5, small[5:]))
		want := verbs.Completion{ID: 9, Op: verbs.OpRecv, Len: 8}
		if op == opSendInvalidate || op == opSendBoth {
			want.Op, want.Imm = verbs.OpRecvInvalidate, r.RemoteKey
		}
		require.Equal(t, want, e.Received())
		require.Equal(t, small, buf)
		require.Equal(t, small, r.Buf)
	}
	p.transmit(write(r.RemoteKey, r.Addr, small))
	p.expectTerminate(0x1100)
}

func TestLargestPossibleFPDU(t *testing.T) {
	p, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	e := conformance.Drive(t, q)
	want := conformance.Pattern(3, 1<<16-1-18)
	got := make([]byte, len(want))
	e.PostRecv(1, segs(got)...)
	p.transmit(send(1, want))
	e.Received()
	require.Equal(t, want, got)
}
