package stream

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// watchTrims returns a function that says how many bytes of c's base window were not zero at
// each trim so far.
func watchTrims(c *Conn) func() []int {
	c.driver.Lock()
	defer c.driver.Unlock()
	var left []int
	w := &c.in.window
	trim := w.trimBase
	w.trimBase = func() {
		trim()
		base := w.base.region.Buf
		left = append(left, len(base)-bytes.Count(base, []byte{0}))
	}
	return func() []int {
		c.driver.Lock()
		defer c.driver.Unlock()
		return left
	}
}

func TestAnIdleStreamKeepsOnlyWhatIsUnread(t *testing.T) {
	for _, read := range []int{0, 100, baseChunk, 3*baseChunk + 1, 1 << 20} {
		onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
			client, server := openPair(t, a, b, extensionVersion, Config{})
			trims := watchTrims(server)
			transfer(t, client, server, read)
			time.Sleep(3 * firstTrimDelay)
			require.Equal(t, []int{0}, trims())

			_, err := client.Write([]byte("read unread"))
			require.NoError(t, err)
			_, err = io.ReadFull(server, make([]byte, len("read ")))
			require.NoError(t, err)
			time.Sleep(3 * laterTrimDelay)
			require.Equal(t, []int{0, len("unread")}, trims())
			require.NoError(t, client.CloseWrite())
			rest, err := io.ReadAll(server)
			require.NoError(t, err)
			require.Equal(t, "unread", string(rest))
		})
	}
}

// A Write may have arrived without the message that announces it.
func TestTrimKeepsDataThatIsArriving(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, _, _ *modelQP) {
		s, peer := openWithRawPeer(t, models["software"], plainHello)
		trims := watchTrims(s)
		peer.write(peer.stream.firstBuffer, []byte("early"))
		time.Sleep(3 * firstTrimDelay)
		require.Len(t, trims(), 1)
		peer.sendWords(opData | word(len("early")))
		got := make([]byte, len("early"))
		_, err := io.ReadFull(s, got)
		require.NoError(t, err)
		require.Equal(t, "early", string(got))
	})
}

func TestSparseTrafficIsTrimmedOnlyOnce(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		trims := watchTrims(server)
		for range 100 {
			transfer(t, client, server, 64)
			time.Sleep(3 * firstTrimDelay)
		}
		require.Len(t, trims(), 1)
	})
}
