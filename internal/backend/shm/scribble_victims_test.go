//go:build linux

package shm

import (
	"encoding/binary"
	"errors"
	"io"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A qpVictim owns a bare queue pair.
type qpVictim struct {
	t          *testing.T
	qp         *qp
	concurrent bool
	regions    []*victimRegion

	mu sync.Mutex
	// posted has the work by its ID.
	posted []*victimWork
}

type victimRegion struct {
	*verbs.Region
	memory guarded
	// writable means that the peer may have changed the memory.
	writable bool
}

type victimWork struct {
	memory    guarded // nil if the work only sends
	isReceive bool
	completed bool
}

func newQPVictim(t *testing.T, concurrent bool) (victim, *rawPeer) {
	q, peer := openWithRawPeer(t)
	v := &qpVictim{t: t, qp: q, concurrent: concurrent}
	for _, access := range []verbs.Access{
		verbs.RemoteRead | verbs.RemoteWrite, verbs.RemoteRead, verbs.RemoteWrite, verbs.LocalWrite,
	} {
		size := regionSize
		if len(v.regions) == 0 {
			size = 40_000
		}
		r := &victimRegion{memory: newGuarded(size), writable: access&verbs.RemoteWrite != 0}
		if access&verbs.RemoteRead != 0 {
			clear(r.memory.buf())
		}
		var err error
		r.Region, err = q.Domain().Register(r.memory.buf(), access)
		require.NoError(t, err)
		v.regions = append(v.regions, r)
	}
	return v, peer
}

func (v *qpVictim) targets() (all []target) {
	for _, r := range v.regions {
		all = append(all, target{r.Addr, r.RemoteKey})
	}
	return all
}

func (v *qpVictim) add(w *victimWork) (id uint64) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.posted = append(v.posted, w)
	return uint64(len(v.posted) - 1)
}

// take ignores errors, since the peer may have broken the connection.
func (v *qpVictim) take(arg step) {
	switch arg.kind() {
	case stepPoll:
		if v.concurrent {
			v.qp.Interrupt()
			return
		}
		cs := make([]verbs.Completion, 1+arg[1]%8)
		n, _ := v.qp.Poll(cs)
		v.complete(cs[:n])
	case stepSend:
		_ = v.qp.PostSend([]verbs.SendWR{v.newSend(arg)})
	case stepReceive:
		w := &victimWork{memory: newGuarded(min(length(arg[1]), 1<<16)), isReceive: true}
		_ = v.qp.PostRecv([]verbs.RecvWR{{ID: v.add(w), Segments: w.memory.segments()}})
	case stepRevoke:
		r := v.regions[int(arg[1])%len(v.regions)]
		assert.NoError(v.t, r.Close())
		copy(r.Buf, privateBytes)
		r.writable = false
	case stepTrim:
		trimNow(v.qp)
	}
}

// trimNow does what the timer would, if that is running.
func trimNow(q *qp) {
	q.tx.mu.Lock()
	due := q.tx.trimmer != nil && q.tx.trimmer.Stop()
	q.tx.mu.Unlock()
	if due {
		q.trim()
	}
}

func (v *qpVictim) newSend(arg step) verbs.SendWR {
	ops := [...]verbs.Op{verbs.OpSend, verbs.OpSendImm, verbs.OpWrite, verbs.OpWriteImm, verbs.OpRead, verbs.OpFlush}
	wr := verbs.SendWR{Op: ops[int(arg[1])%len(ops)], Flags: verbs.Flags(arg[3]) & verbs.Signaled}
	w := new(victimWork)
	switch size := length(arg[2]); wr.Op {
	case verbs.OpFlush:
	case verbs.OpRead:
		w.memory = newGuarded(min(size, 1<<16))
		wr.Segments = w.memory.segments()
	default:
		wr.Flags |= verbs.Flags(arg[3]) & verbs.Inline
		wr.Segments = []verbs.Segment{{Buf: toSend[len(toSend)-size:]}}
	}
	wr.ID = v.add(w)
	return wr
}

// complete takes back the memory of finished work, and makes it private.
func (v *qpVictim) complete(cs []verbs.Completion) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, c := range cs {
		w := v.posted[c.ID]
		assert.False(v.t, w.completed, "work completed twice")
		assert.Equal(v.t, w.isReceive, c.Op == verbs.OpRecv || c.Op == verbs.OpRecvImm || c.Op == verbs.OpRecvWriteImm)
		w.completed = true
		if w.isReceive && c.Op != verbs.OpRecvWriteImm {
			assert.LessOrEqual(v.t, int(c.Len), len(w.memory.buf()))
			assert.True(v.t, isPrivate(w.memory.buf()[c.Len:]), "a receive has changed beyond its message")
		}
		if w.memory != nil {
			copy(w.memory.buf(), privateBytes)
		}
	}
}

func (v *qpVictim) waitForEnd() {
	cs := make([]verbs.Completion, 4)
	for {
		n, err := v.qp.Wait(cs)
		if err != nil {
			assertPeersFault(v.t, err)
			return
		}
		v.complete(cs[:n])
	}
}

func assertPeersFault(t *testing.T, err error) {
	assert.True(t, errors.Is(err, verbs.ErrDisconnected) || errors.Is(err, verbs.ErrProtocol) ||
		errors.Is(err, verbs.ErrAccess), "an error of no known kind: %v", err)
}

func (v *qpVictim) closeAndCheck() {
	require.NoError(v.t, v.qp.Close())
	for i, r := range v.regions {
		require.NoError(v.t, r.Close())
		require.True(v.t, r.memory.isIntact(), "bytes around region %d have changed", i)
		unchanged := isPrivate(r.Buf) || string(r.Buf) == string(toSend[:len(r.Buf)])
		require.True(v.t, r.writable || unchanged, "region %d has changed without the right", i)
	}
	for _, w := range v.posted {
		if w.memory != nil {
			require.True(v.t, w.memory.isIntact(), "bytes around a buffer have changed")
			require.True(v.t, !w.completed || isPrivate(w.memory), "a buffer has changed after its completion")
		}
	}
}

// A streamVictim owns a stream.
type streamVictim struct {
	t          *testing.T
	conn       *stream.Conn
	concurrent bool
	hello      []byte
	buffer     guarded
	bytesRead  int64
}

// The offsets in a stream's handshake of the receive buffer, and of the table of buffers.
const helloBuffer, helloTable = 24, 8

func newStreamVictim(t *testing.T, concurrent bool) (victim, *rawPeer) {
	hello := make([]byte, 56)
	copy(hello, []byte{1, 4, 0, 64, 1}) // the versions, the extensions' flag and the credits
	binary.BigEndian.PutUint32(hello[helloTable+12:], 8)
	binary.BigEndian.PutUint32(hello[helloBuffer+12:], 4<<20)
	parsed, err := stream.ParseHello(hello)
	require.NoError(t, err)

	peer, r := newRawPeer(t)
	c, err := stream.Accept(t.Context(), r, parsed, stream.Config{})
	require.NoError(t, err)
	t.Cleanup(c.Abort)
	answer, err := readAnswer(t.Context(), peer.sock, secret{})
	require.NoError(t, err)
	v := &streamVictim{t: t, conn: c, concurrent: concurrent, hello: answer.PrivateData, buffer: newGuarded(regionSize)}
	return v, peer
}

func (v *streamVictim) targets() (all []target) {
	for _, at := range []int{helloBuffer, helloTable} {
		all = append(all, target{binary.BigEndian.Uint64(v.hello[at:]), binary.BigEndian.Uint32(v.hello[at+8:])})
	}
	return all
}

// take ignores errors, since the peer may have broken the connection.
func (v *streamVictim) take(arg step) {
	switch arg.kind() {
	case stepPoll:
		v.conn.CatchUp()
	case stepSend:
		v.conn.TryWrite(nil, toSend[len(toSend)-length(arg[2]):])
	case stepReceive:
		if arrived, _ := v.conn.Received(); !v.concurrent && arrived > v.bytesRead {
			_ = v.read(min(1+length(arg[1]), regionSize))
		}
	case stepRevoke:
		_ = v.conn.CloseWrite()
	}
}

func (v *streamVictim) read(size int) error {
	buf := v.buffer.buf()
	copy(buf, privateBytes)
	n, err := v.conn.Read(buf[:size])
	v.bytesRead += int64(n)
	assert.True(v.t, isPrivate(buf[size:]), "Read has gone beyond its buffer")
	return err
}

func (v *streamVictim) waitForEnd() {
	var err error
	for err == nil {
		err = v.read(regionSize)
	}
	if err != io.EOF {
		assertPeersFault(v.t, err)
	}
}

func (v *streamVictim) closeAndCheck() {
	v.conn.Abort()
	require.True(v.t, v.buffer.isIntact(), "bytes around Read's buffer have changed")
}
