package stream

import (
	"encoding/binary"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestBadMessages(t *testing.T) {
	for name, words := range map[string][]word{
		"reserved opcode":    {1 << 29},
		"count past buffer":  {opData | baseWindow},
		"data after the end": {opControl | word(controlShutdown), opData | 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c, peer := openWithRawPeer(t, models["infiniband"], plainHello)
				peer.sendWords(words...)
				time.Sleep(time.Second)
				_, err := c.Write([]byte{0})
				require.ErrorIs(t, err, verbs.ErrProtocol)
			})
		})
	}
}

// No sequence of messages may crash or hang a stream, or make it hold more than
// its limits allow.
func FuzzMessages(f *testing.F) {
	for _, immediate := range []bool{true, false} {
		f.Add(immediate, true, []byte{0, 0, 0x1f, 0xb8, 0xe0, 0, 0, 17, 0x80, 1, 0, 9, 0xe0, 0, 0, 18})
		f.Add(immediate, false, []byte{0, 0, 0, 1, 0x80, 0, 0, 0, 0xe0, 0, 0, 0})
	}
	f.Fuzz(func(t *testing.T, immediate, extended bool, script []byte) {
		caps := models["iwarp"]
		caps.Immediate = immediate
		caps.Quirks.EarlyCompletion = !immediate
		synctest.Test(t, func(t *testing.T) {
			c, peer := openWithRawPeer(t, caps, func(qp *modelQP) Hello {
				h := plainHello(qp)
				if extended {
					h.version = extensionVersion
				}
				return h
			})
			for i := 0; len(script) >= wordLen && i < 60; i, script = i+1, script[wordLen:] {
				if i%7 == 3 {
					peer.write(remoteBuffer{addr: peer.stream.table.addr + uint64(i%tableSlots*slotLen), key: peer.stream.table.key}, script[:min(len(script), slotLen)])
				}
				peer.sendWords(word(binary.BigEndian.Uint32(script)))
				_ = c.SetReadDeadline(time.Now().Add(time.Duration(script[1]) * 10 * time.Millisecond))
				_, _ = c.Read(make([]byte, int(script[2])<<8))
				time.Sleep(time.Millisecond)
			}
			stats := c.Stats()
			require.LessOrEqual(t, stats.Window, DefaultMaxWindow)
			require.NoError(t, c.Close())
		})
	})
}
