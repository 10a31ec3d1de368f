package stream

import (
	"encoding/binary"
	"encoding/hex"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestStockPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, peer := openWithRawPeer(t, models["infiniband"], plainHello)
		require.NoError(t, c.SetWriteDeadline(time.Now().Add(time.Second)))
		for range 8 {
			_, err := c.Write([]byte{0})
			require.NoError(t, err)
		}
		_, err := c.Write([]byte{0})
		require.Equal(t, os.ErrDeadlineExceeded, err, "half of 16 credits stay spare")
		require.Len(t, peer.receivedWords(), 8)

		// What rsockets may send and we need not understand.
		peer.sendWords(opLocal, opIOMap|3, opControl|1, opControl|word(controlReclaim), opData, opCredit|24)
		require.NoError(t, c.SetWriteDeadline(time.Time{}))
		_, err = c.Write([]byte{0})
		require.NoError(t, err)
		require.NoError(t, c.Commit())
		c.Abort()
		for _, w := range peer.receivedWords() {
			require.Contains(t, []word{opData | 1, opCredit | 97, opControl | word(controlDisconnect)}, w)
		}
	})
}

func TestBigEndianPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table remoteBuffer
		c, peer := openWithRawPeer(t, models["software"], func(qp *modelQP) Hello {
			h := plainHello(qp)
			h.bigEndian = true
			table = h.table
			return h
		})
		data := randomBytes(baseChunk + 3)
		peer.write(peer.stream.firstBuffer, data)
		require.NoError(t, peer.qp.PostSend([]verbs.SendWR{{
			Op: verbs.OpSend, Flags: verbs.Inline,
			Segments: []verbs.Segment{{Buf: binary.BigEndian.AppendUint32(nil, uint32(len(data)))}},
		}}))
		got := make([]byte, len(data)+1)
		n, err := c.Read(got)
		require.NoError(t, err)
		require.Equal(t, data, got[:n])

		peer.receivedWords()
		slot, err := peer.qp.domain.Lease(table.key, table.addr+slotLen, slotLen, verbs.RemoteWrite)
		require.NoError(t, err)
		defer slot.Release()
		firstHalf := peer.stream.firstBuffer
		firstHalf.len /= 2
		require.Equal(t, firstHalf, parseRemoteBuffer(slot.Buf, binary.BigEndian))
	})
}

// What a stream sends on iWARP, where words and table slots are bytes that this package encodes.
func TestMessagesVersion1(t *testing.T) {
	onModel(t, models["iwarp"], 1, func(t *testing.T, a, b *modelQP) {
		var (
			mu    sync.Mutex
			words []string
			slot  []byte
		)
		spy := func(wrs []verbs.SendWR) {
			mu.Lock()
			defer mu.Unlock()
			for _, wr := range wrs {
				if wr.Op == verbs.OpSend {
					words = append(words, hex.EncodeToString(wr.Segments[0].Buf))
				} else if len(wr.Segments) > 0 && len(wr.Segments[0].Buf) == slotLen {
					slot = slices.Clone(wr.Segments[0].Buf)
				}
			}
		}
		sent := func() (since []string) {
			mu.Lock()
			defer mu.Unlock()
			since, words = words, nil
			return since
		}
		client, server := openPair(t, &spyQP{modelQP: a, posting: spy}, &spyQP{modelQP: b, posting: spy}, 1, Config{})
		client.sendFirstMessage()
		require.NoError(t, client.Commit())
		transfer(t, client, server, baseChunk)
		time.Sleep(time.Second)
		require.Equal(t, []string{"60000080", "100000e0", "b81f0000", "61000180"}, sent(),
			"a limit of 96, commit, data, a buffer with a limit of 97")
		require.Equal(t, "b81f0000", hex.EncodeToString(slot[12:]), "a slot ends with a length of 8120")

		transfer(t, client, server, 1<<20)
		time.Sleep(3 * idlePeriod)
		require.Subset(t, sent(), []string{"110000e0", "120000e0"}, "reclaim and yield")
		require.NoError(t, client.CloseWrite())
		require.NoError(t, client.Close())
		require.Equal(t, []string{"020000e0", "000000e0"}, sent(), "shutdown, disconnect")
	})
}
