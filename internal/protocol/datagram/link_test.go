package datagram

import (
	"bytes"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// messagesIn returns the messages that readFrames finds in data.
func messagesIn(data []byte) (messages []string, err error) {
	err = readFrames(bytes.NewReader(data), func(payload *bufpool.Buffer) {
		messages = append(messages, string(payload.Bytes))
		payload.Release()
	})
	return messages, err
}

func TestFrames(t *testing.T) {
	const (
		oneByte     = "\x00\x00\x00\x01a"
		unknownType = "\x07\x00\x00\x03new"
		empty       = "\x00\x00\x00\x00"
		incomplete  = "\x00\x00\x00\x09cut"
	)
	messages, err := messagesIn([]byte(oneByte + unknownType + empty + incomplete))
	require.Equal(t, io.EOF, err)
	require.Equal(t, []string{"a", ""}, messages)

	_, err = messagesIn([]byte{0, 1, 0, 1}) // one byte more than MaxMessage
	require.ErrorIs(t, err, verbs.ErrProtocol)
}

func FuzzFrames(f *testing.F) {
	f.Add(appendFrame(appendFrame(nil, []byte("one")), nil))
	f.Add([]byte{1, 0, 0, 1, 0, 0, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, b []byte) {
		messages, err := messagesIn(b)
		require.True(t, err == io.EOF || errors.Is(err, verbs.ErrProtocol), err)
		for _, m := range messages {
			var found bool
			_, b, found = bytes.Cut(b, appendFrame(nil, []byte(m)))
			require.True(t, found, "the message %q was not sent", m)
		}
	})
}
