//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package umad

import (
	"bytes"
	"encoding/binary"
	"syscall"
	"testing"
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
	var errno int32
	lib.errnoLocation = func() *int32 { return &errno }
	lib.setAddr = func(*byte, int32, int32, int32, uint32) int32 { return 0 }
	lib.setPKey = func(*byte, int32) int32 { return 0 }
	lib.size = func() uintptr { return headerSize }
	lib.closePort = func(int32) int32 { return 0 }
	p := &Port{lib: lib, header: headerSize, device: "mock0", number: 1} // sysfs has no such device
	p.manager.Store(&managerAddress{lid: manager, gid: [16]byte{0xfe, 0x80, 8: 2, 15: 2}})
	return p
}

// fail is how libibumad reports a failed system call.
func (l *library) fail(returned, cause syscall.Errno) int32 {
	*l.errnoLocation() = int32(cause)
	return -int32(returned)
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

func TestSendAddsAGRHOnceThePortRefusesPacketsWithout(t *testing.T) {
	p := mock()
	var gids [][]byte
	p.lib.send = func(_, _ int32, buf *byte, _, _, _ int32) int32 {
		header := unsafe.Slice(buf, headerSize)
		if header[hasGRHOffset] == 0 {
			gids = append(gids, nil)
			return p.lib.fail(syscall.EIO, syscall.EINVAL)
		}
		gids = append(gids, header[gidOffset:][:16])
		return 0
	}
	for range 2 {
		require.NoError(t, p.Send(samad.Message{Method: samad.Get}.Marshal()))
	}
	sa := p.manager.Load().gid[:]
	require.Equal(t, [][]byte{nil, sa, sa}, gids)
	require.EqualValues(t, 2, p.outstanding.Load())
}

func TestErrorsNameTheSystemCallsCause(t *testing.T) {
	p := mock()
	p.lib.send = func(_, _ int32, _ *byte, _, _, _ int32) int32 { return p.lib.fail(syscall.EIO, syscall.ENOMEM) }
	require.ErrorIs(t, p.Send(samad.Message{Method: samad.Get}.Marshal()), syscall.ENOMEM)

	for _, cause := range []syscall.Errno{syscall.EMFILE, syscall.EACCES} {
		p.lib.openPort = func(string, int32) int32 { return p.lib.fail(syscall.EIO, cause) }
		err := p.open()
		require.ErrorIs(t, err, cause)
		require.NotContains(t, err.Error(), "ib_umad")
	}

	// Only EINVAL means that another process has the Reports.
	p.lib.openPort = func(string, int32) int32 { return 3 }
	for cause, want := range map[syscall.Errno]error{syscall.ENOMEM: syscall.ENOMEM, syscall.EINVAL: nil} {
		p.reportsErr = nil
		p.lib.register = func(_, _, _ int32, _ uint8, methods *[2]uint64) int32 {
			if methods == nil {
				return 0
			}
			return p.lib.fail(syscall.EPERM, cause)
		}
		require.ErrorIs(t, p.open(), want)
		require.Equal(t, want == nil, p.Reports() != nil)
	}
}
