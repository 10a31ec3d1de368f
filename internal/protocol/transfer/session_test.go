package transfer

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// A rawInitiator speaks to an owner without following the protocol.
type rawInitiator struct {
	t      *testing.T
	owner  *Node
	pool   *Pool
	via    verbs.Provider
	path   provider.Path
	stream Stream
	in     *inbox
	secret secret
	lastID uint64
}

func newRawInitiator(t *testing.T) *rawInitiator {
	fabric := simtest.Pair(t, simfabric.Config{}, 1)
	r := &rawInitiator{t: t, via: simtest.Provider(fabric.A), secret: secret{1}}
	providers := []verbs.Provider{simtest.Provider(fabric.B)}
	r.owner = New(Config{Providers: providers})
	cfg := listen.Config{Providers: providers, Addr: simtest.Addr(fabric.B, 0, 1), Backlog: 1, Tracer: listen.NoTracer{}}
	cfg.Divert = r.owner.Divert
	l, err := listen.Streams(cfg, func(c dial.Conn, _ dial.Outcome) Stream { return Stream{Single: c.Single} })
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = r.owner.Close(), l.Close() })
	memory, err := SliceMemory(make([]byte, 100))
	require.NoError(t, err)
	r.pool, err = r.owner.Register(memory)
	require.NoError(t, err)

	r.path, err = r.via.Route(t.Context(), verbs.Query{Remote: cfg.Addr})
	require.NoError(t, err)
	r.stream.Single, err = stream.Dial(t.Context(), r.via, r.path, stream.Config{})
	require.NoError(t, err)
	t.Cleanup(r.stream.Abort)
	accepted, err := l.Accept()
	require.NoError(t, err)
	r.owner.Serve(accepted, 1)
	r.in = newInbox(r.stream, maxRanges*rangeLen)
	r.send(header{kind: kindHello, code: version + 1}, append([]byte(helloTag), r.secret[:]...))
	r.expect(kindWelcome)
	return r
}

func (r *rawInitiator) send(h header, body []byte) {
	_, err := r.stream.conn().Write(appendMessage(nil, h, body))
	require.NoError(r.t, err)
}

// expect returns the body of the next message, which has to be of the given kind or about a fence.
func (r *rawInitiator) expect(want kind) []byte {
	r.t.Helper()
	h, body, err := r.in.next()
	require.NoError(r.t, err)
	if h.kind == kindFenced {
		return r.expect(want)
	}
	require.Equal(r.t, want, h.kind)
	return body
}

// open lends bytes 10 to 19 and 30 to 39, and opens that lease.
func (r *rawInitiator) open(rights verbs.Access) (l *Lease, grant uint64) {
	self := NewTarget(1, 1, []netip.Addr{r.path.Remote.Addr()})
	l, err := NewLease(r.pool, self, rights, []verbs.Range{{Offset: 30, Len: 10}, {Offset: 10, Len: 10}})
	require.NoError(r.t, err)
	r.lastID++
	r.send(header{kind: kindOpen, grant: r.lastID}, l.ticket.secret[:])
	r.expect(kindGrant)
	return l, r.lastID
}

func (r *rawInitiator) dialRail() (verbs.QP, uint64, error) {
	qp, err := r.via.NewQP(context.Background(), r.path, verbs.QPConfig{SendDepth: 1})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = qp.Close() })
	r.lastID++
	id := r.lastID * maxRails
	request := railRequest{session: r.secret, id: id}.marshal()
	_, err = qp.Connect(context.Background(), verbs.Params{PrivateData: request, InitiatorDepth: 1})
	return qp, id, verbs.ExplainBusy(err)
}

// try reads or writes n bytes at an offset of the pool on a new rail, with the key that choose picks.
func (r *rawInitiator) try(grant uint64, op verbs.Op, offset, n int, choose func(extent) remote) error {
	qp, id, err := r.dialRail()
	require.NoError(r.t, err)
	r.send(header{kind: kindAskKeys, grant: grant, id: id}, nil)
	extents, err := parseExtents(r.expect(kindKeys))
	require.NoError(r.t, err)
	target := choose(extents[0])
	require.NoError(r.t, qp.PostSend([]verbs.SendWR{{
		Op: op, Flags: verbs.Signaled, Segments: []verbs.Segment{{Buf: make([]byte, n)}},
		RemoteAddr: target.addr + uint64(offset), RemoteKey: target.key,
	}}))
	_, err = qp.Wait(make([]verbs.Completion, 1))
	return err
}

func readKey(e extent) remote  { return e.read }
func writeKey(e extent) remote { return e.write }

func TestSoftwareEnforcesALeaseExactly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRawInitiator(t)
		_, grant := r.open(allRights)
		for access, allowed := range map[verbs.Range]bool{
			{Offset: 10, Len: 10}: true, {Offset: 39, Len: 1}: true,
			{Offset: 9, Len: 2}: false, {Offset: 19, Len: 2}: false, {Offset: 25, Len: 1}: false,
			{Offset: 10, Len: 30}: false, {Offset: 40, Len: 1}: false, {Offset: 0, Len: 1}: false,
		} {
			for op, key := range map[verbs.Op]func(extent) remote{verbs.OpRead: readKey, verbs.OpWrite: writeKey} {
				err := r.try(grant, op, access.Offset, access.Len, key)
				if allowed {
					require.NoError(t, err)
				} else {
					require.ErrorIs(t, err, verbs.ErrAccess, access)
				}
			}
		}
	})
}

func TestATicketGivesNoKeyForTheOtherRight(t *testing.T) {
	for _, adapters := range []bool{false, true} {
		t.Run(fmt.Sprint(adapters), func(t *testing.T) {
			if adapters {
				UseAdapters(t)
			}
			synctest.Test(t, func(t *testing.T) {
				r := newRawInitiator(t)
				_, reading := r.open(verbs.RemoteRead)
				_, writing := r.open(verbs.RemoteWrite)
				require.NoError(t, r.try(reading, verbs.OpRead, 10, 1, readKey))
				require.NoError(t, r.try(writing, verbs.OpWrite, 10, 1, writeKey))
				for _, key := range []func(extent) remote{readKey, writeKey} {
					require.ErrorIs(t, r.try(reading, verbs.OpWrite, 10, 1, key), verbs.ErrAccess)
					require.ErrorIs(t, r.try(writing, verbs.OpRead, 10, 1, key), verbs.ErrAccess)
				}
			})
		})
	}
}

func TestAStrangerGetsNoRailAndIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRawInitiator(t)
		r.send(header{kind: kindOpen, grant: 1}, make([]byte, len(secret{})))
		r.expect(kindRevoke)
		_, _, err := r.dialRail()
		require.ErrorContains(t, explainRefusal(err), "has shown no ticket")
		r.expect(kindBye)
	})
}

func TestAPeerThatIgnoresARevocationGetsNoRail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRawInitiator(t)
		l, grant := r.open(allRights)
		qp, _, err := r.dialRail()
		require.NoError(t, err)
		l.Revoke()
		_, err = qp.Wait(make([]verbs.Completion, 1))
		require.ErrorIs(t, err, verbs.ErrDisconnected)
		_, _, err = r.dialRail()
		require.ErrorIs(t, err, verbs.ErrBusy)

		r.send(header{kind: kindRelease, grant: grant}, nil)
		time.Sleep(time.Millisecond)
		_, _, err = r.dialRail()
		require.NoError(t, err)
	})
}

func TestAPeerThatIsStoppingGetsMoreTimeButNotForEver(t *testing.T) {
	for releaseAfter, wantCutoffs := range map[time.Duration]int64{2 * revokeGrace: 0, time.Hour: 1} {
		synctest.Test(t, func(t *testing.T) {
			r := newRawInitiator(t)
			l, grant := r.open(allRights)
			_, _, err := r.dialRail()
			require.NoError(t, err)
			r.send(header{kind: kindStopping, grant: grant}, nil)
			defer time.AfterFunc(releaseAfter, func() { r.send(header{kind: kindRelease, grant: grant}, nil) }).Stop()
			began := time.Now()
			l.Revoke()
			require.InDelta(t, min(releaseAfter, 3*revokeGrace), time.Since(began), float64(time.Millisecond))
			require.Equal(t, wantCutoffs, r.owner.Stats().Cutoffs)
		})
	}
}

func TestAPeerThatDoesNotReadIsNotAnsweredWithoutBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRawInitiator(t)
		r.open(allRights)
		var requests []byte
		for range 1000 {
			requests = appendMessage(requests, header{kind: kindDone}, nil)
		}
		require.NoError(t, r.stream.Single.SetWriteDeadline(time.Now().Add(time.Second)))
		sent := 0
		for err := error(nil); err == nil && sent < 64*maxUnread; sent += len(requests) {
			_, err = r.stream.conn().Write(requests)
		}
		require.Less(t, sent, 16*maxUnread)
	})
}

// FuzzOwner sends an owner any messages. It must still take its lease back, and close.
func FuzzOwner(f *testing.F) {
	for k := range kindStopping + 2 {
		f.Add(appendMessage(nil, header{kind: k, code: 1, grant: 1, id: 2 * maxRails}, nil))
	}
	f.Fuzz(func(t *testing.T, messages []byte) {
		synctest.Test(t, func(t *testing.T) {
			r := newRawInitiator(t)
			l, _ := r.open(allRights)
			_, _, err := r.dialRail()
			require.NoError(t, err)
			require.NoError(t, r.stream.Single.SetWriteDeadline(time.Now().Add(time.Second)))
			_, _ = r.stream.conn().Write(messages)
			time.Sleep(time.Millisecond)
			began := time.Now()
			l.Revoke()
			require.LessOrEqual(t, time.Since(began), (1+stoppingGraces)*revokeGrace)
		})
	})
}
