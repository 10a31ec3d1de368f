package stream

import (
	"encoding/hex"
	"errors"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Version 1 of the extended handshake, as docs/wire.md lays it out. Later
// releases must go on reading it.
const helloV1 = "01040060" + "01490700" + "0000400000001000" + "aabbccdd" + "00000008" +
	"0000400000001080" + "aabbccdd" + "00001fc0" + "000102030405060708090a0b0c0d0e0f"

func TestHelloVersion1(t *testing.T) {
	wire, err := hex.DecodeString(helloV1)
	require.NoError(t, err)
	want := Hello{
		Racing: true, version: 1, dscp: 18, credits: 96,
		Extension: Extension{Kind: 7, Token: [16]byte{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}},
		table:     remoteBuffer{addr: 0x400000001000, key: 0xaabbccdd, len: 8},
		first:     remoteBuffer{addr: 0x400000001080, key: 0xaabbccdd, len: 8128},
	}
	got, err := ParseHello(wire)
	require.NoError(t, err)
	require.Equal(t, want, got)
	require.Equal(t, wire, want.marshal())

	probe := Hello{Probe: true, version: 1}
	require.Equal(t, []byte{0x80, 0x04}, probe.marshal()[:2])

	wire[4] = 9
	got, err = ParseHello(wire)
	require.NoError(t, err)
	require.Equal(t, want, got, "a later version is spoken to in ours")

	wire[1] = 0x02
	got, err = ParseHello(wire)
	require.NoError(t, err)
	require.Equal(t, Hello{credits: 96, table: want.table, first: want.first}, got, "without the flag, the spare bytes mean nothing")
}

func FuzzParseHello(f *testing.F) {
	wire, _ := hex.DecodeString(helloV1)
	f.Add(wire)
	f.Add(wire[:39])
	f.Add(make([]byte, 56))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := ParseHello(b)
		if err != nil {
			require.ErrorIs(t, err, verbs.ErrProtocol)
			require.ErrorIs(t, explain(&verbs.RejectError{Data: b}), syscall.ECONNREFUSED)
			return
		}
		again, err := ParseHello(h.marshal())
		require.NoError(t, err)
		again.bigEndian = h.bigEndian
		require.Equal(t, h, again)
	})
}

func TestRefusal(t *testing.T) {
	refuse := func(why error) error {
		return explain(&verbs.RejectError{Reason: verbs.RejectApplication, Data: append(Refusal(why), 0, 0)})
	}
	require.True(t, verbs.Retryable(refuse(ErrBacklog)))
	err := refuse(&verbs.MemoryLimitError{})
	require.ErrorContains(t, err, "the listener reports: out of lockable memory")
	require.NotErrorIs(t, err, verbs.ErrNoMemory)
	require.False(t, verbs.Retryable(err))
	require.IsType(t, &verbs.RejectError{}, refuse(errors.New("other")))
}

func TestRefusalsVersion1(t *testing.T) {
	for wire, why := range map[string]error{
		"RDMC\x01\x00": nil,
		"RDMC\x01\x01": verbs.ErrProtocol,
		"RDMC\x01\x02": ErrBacklog,
		"RDMC\x01\x03": verbs.ErrNoMemory,
		"RDMC\x01\x04": verbs.ErrNoQueuePairs,
		"RDMC\x01\x05": ErrJoin,
	} {
		require.Equal(t, wire, string(Refusal(why)))
		require.Equal(t, why, Refused(&verbs.RejectError{Data: []byte(wire)}))
	}
}

// What a stream sends on iWARP, where words and table slots are bytes of ours.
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
				} else if slot == nil {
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
		client, server := join(t, &spyQP{modelQP: a, posting: spy}, &spyQP{modelQP: b, posting: spy}, 1, Config{})
		require.Equal(t, "b81f0000", hex.EncodeToString(slot[12:]), "a slot ends with a length of 8120")
		require.NoError(t, client.Commit())
		transfer(t, client, server, 0x102)
		time.Sleep(time.Second)
		require.Equal(t, []string{"60000180", "100000e0", "02010000", "61000180"}, sent(),
			"a buffer with a limit of 96, commit, data, a buffer with a limit of 97")

		transfer(t, client, server, 1<<20)
		time.Sleep(3 * idlePeriod)
		require.Subset(t, sent(), []string{"110000e0", "120000e0"}, "reclaim and yield")
		require.NoError(t, client.CloseWrite())
		require.NoError(t, client.Close())
		require.Equal(t, []string{"020000e0", "000000e0"}, sent(), "shutdown, disconnect")
	})
}
