//go:build linux && (cgo || rdmadevice)

package umad

import (
	"bytes"
	"encoding/binary"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

const (
	headerSize = 64
	manager    = 4
)

func packet(status uint32, from uint16, m samad.Message) []byte {
	b := make([]byte, headerSize)
	binary.NativeEndian.PutUint32(b[statusOffset:], status)
	binary.BigEndian.PutUint16(b[lidOffset:], from)
	return append(b, m.Marshal()...)
}

// mock returns a Port whose library does what Linux does and ibsim does not: it
// keeps a message that is too long for the buffer. After the last message, it
// reports that the device has gone.
func mock(queue ...[]byte) *Port {
	lib := &library{
		poll: func(int32, int32) int32 { return 0 },
		recv: func(_ int32, buf *byte, length *int32, _ int32) int32 {
			if len(queue) == 0 {
				return -int32(syscall.EIO)
			}
			dst := unsafe.Slice(buf, headerSize+*length)
			*length = int32(len(queue[0]) - headerSize)
			if copy(dst, queue[0]) < len(queue[0]) {
				return -int32(syscall.ENOSPC)
			}
			queue = queue[1:]
			return 0
		},
	}
	return &Port{lib: lib, header: headerSize, info: PortInfo{managerLID: manager}, infoAt: time.Now().Add(time.Hour)}
}

func TestReceive(t *testing.T) {
	table := samad.Message{Method: samad.GetTable.Response(), Data: bytes.Repeat([]byte{1}, 1024)}
	report := samad.Message{Method: samad.Report}
	p := mock(
		packet(uint32(syscall.ETIMEDOUT), manager, samad.Message{Method: samad.Get}),
		packet(0, manager, table),
		packet(0, manager+1, samad.Message{Method: samad.Report, TID: 1}),
		packet(0, manager, report),
	)
	for _, want := range []samad.Message{table, report} {
		got, err := p.Receive()
		require.NoError(t, err)
		require.Equal(t, want.Marshal(), got)
	}
	_, err := p.Receive()
	require.ErrorIs(t, err, syscall.EIO)
}
