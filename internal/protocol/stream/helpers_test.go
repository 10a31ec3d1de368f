package stream

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A spyQP shows a test each batch, while the stream is unlocked to post it.
type spyQP struct {
	*modelQP
	posting  func([]verbs.SendWR)
	unproven bool
}

func (q *spyQP) PostSend(wrs []verbs.SendWR) error {
	if q.posting != nil {
		q.posting(wrs)
	}
	return q.modelQP.PostSend(wrs)
}

func (*spyQP) ProveWith(verbs.Segment, uint64, uint32) {}
func (q *spyQP) Proves() bool                          { return !q.unproven }

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

// onModels runs test under virtual time on each kind of device, and checks that
// all memory is given back afterwards.
func onModels(t *testing.T, test func(t *testing.T, a, b *modelQP)) {
	for name, caps := range models {
		t.Run(name, func(t *testing.T) { onModel(t, caps, 1, test) })
	}
}

func onModel(t *testing.T, caps verbs.Caps, seed uint64, test func(t *testing.T, a, b *modelQP)) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newModelPair(t, caps, seed)
		t.Cleanup(func() {
			synctest.Wait()
			require.Zero(t, a.domain.registered()+b.domain.registered(), "registered memory")
			for _, budget := range []*budget{&heapBudget, &pinnedBudget} {
				require.Zero(t, budget.used.Load(), "budget")
				require.Zero(t, budget.paused.Load(), "paused")
				require.Zero(t, budget.holders.Load(), "holders")
			}
		})
		test(t, a, b)
	})
}

// transfer moves n bytes, with both ends as quick as they can be.
func transfer(t *testing.T, from, to *Conn, n int) {
	data, got := randomBytes(n), make([]byte, n)
	go func() {
		_, err := from.Write(data)
		assert.NoError(t, err)
	}()
	_, err := io.ReadFull(to, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, got))
	synctest.Wait()
}

// openPair opens a stream over two queue pairs, with the given version of the
// extensions.
func openPair(tb testing.TB, a, b verbs.QP, version uint8, cfg Config) (client, server *Conn) {
	client, server = newConn(a, &cfg), newConn(b, &cfg)
	for c, peer := range map[*Conn]*Conn{client: server, server: client} {
		hello, err := c.prepare(&cfg)
		require.NoError(tb, err)
		hello.version = version
		peer.peer, err = ParseHello(hello.marshal())
		require.NoError(tb, err)
		tb.Cleanup(c.Abort)
	}
	client.start()
	server.start()
	return client, server
}

// A rawPeer lets a test speak to a stream word by word.
type rawPeer struct {
	qp     *modelQP
	stream Hello // what the stream said of itself
}

// openWithRawPeer opens a stream whose peer is the test, which introduces itself as hello.
func openWithRawPeer(tb testing.TB, caps verbs.Caps, hello func(*modelQP) Hello) (*Conn, *rawPeer) {
	a, b := newModelPair(tb, caps, 1)
	c, cfg := newConn(a, new(Config)), Config{}
	own, err := c.prepare(&cfg)
	require.NoError(tb, err)
	for range caps.RecvDepth {
		require.NoError(tb, b.PostRecv([]verbs.RecvWR{{Segments: []verbs.Segment{{Buf: make([]byte, wordLen)}}}}))
	}
	c.peer = hello(b)
	c.start()
	tb.Cleanup(c.Abort)
	return c, &rawPeer{qp: b, stream: own}
}

// plainHello returns the Hello of a plain rsockets peer, with a table of two slots.
func plainHello(qp *modelQP) Hello {
	r, _ := qp.domain.Alloc(1<<20, verbs.RemoteWrite)
	return Hello{
		credits:     16,
		table:       remoteBuffer{addr: r.Addr, key: r.RemoteKey, len: 2},
		firstBuffer: remoteBuffer{addr: r.Addr + 64, key: r.RemoteKey, len: 1 << 19},
	}
}

func (p *rawPeer) sendWords(words ...word) {
	for _, w := range words {
		wr := verbs.SendWR{Op: verbs.OpWriteImm, Imm: uint32(w)}
		if !p.qp.caps.Immediate {
			wr = verbs.SendWR{Op: verbs.OpSend, Flags: verbs.Inline, Segments: []verbs.Segment{{Buf: localByteOrder.AppendUint32(nil, uint32(w))}}}
		}
		_ = p.qp.PostSend([]verbs.SendWR{wr}) // the stream may have failed
	}
}

func (p *rawPeer) write(to remoteBuffer, data []byte) {
	_ = p.qp.PostSend([]verbs.SendWR{{
		Op: verbs.OpWrite, Flags: verbs.Inline, Segments: []verbs.Segment{{Buf: data}}, RemoteAddr: to.addr, RemoteKey: to.key,
	}})
}

// receivedWords returns the words that have come, once the stream has had time to send them.
func (p *rawPeer) receivedWords() (words []word) {
	time.Sleep(100 * time.Millisecond)
	cs := make([]verbs.Completion, 256)
	n, _ := p.qp.Poll(cs)
	for _, c := range cs[:n] {
		words = append(words, word(c.Imm))
	}
	return words
}

// closeOn closes the peer's queue pair when last arrives.
func (p *rawPeer) closeOn(last word) error {
	var cs [1]verbs.Completion
	for word(cs[0].Imm) != last {
		if _, err := p.qp.Wait(cs[:]); err != nil {
			return err
		}
	}
	return p.qp.Close()
}
