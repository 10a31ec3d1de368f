//go:build linux

package shm

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func memfd(t *testing.T, flags, size, seals int) int {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING|flags)
	if flags == unix.MFD_HUGETLB && err != nil {
		t.Skip("the kernel has no huge pages:", err)
	}
	require.NoError(t, err)
	t.Cleanup(func() { closeFD(fd) })
	require.NoError(t, unix.Ftruncate(fd, int64(size)))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	require.NoError(t, err)
	return fd
}

func openFD(t *testing.T, path string, flags int) int {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o600)
	require.NoError(t, err)
	t.Cleanup(func() { closeFD(fd) })
	return fd
}

func TestMemoryThatCouldFaultIsRefused(t *testing.T) {
	requireNothingLeft(t)
	const shrink = unix.F_SEAL_SHRINK
	sealed := func(flags, size, seals int) func(*testing.T) int {
		return func(t *testing.T) int { return memfd(t, flags, size, seals) }
	}
	reopened := func(flags int) func(*testing.T) int {
		return func(t *testing.T) int { return openFD(t, fmt.Sprint("/proc/self/fd/", goodMemory(t)), flags) }
	}
	for _, c := range []struct {
		name string
		open func(*testing.T) int
		want string
	}{
		{"unsealed", sealed(0, segmentSize, 0), "not sealed"},
		{"other seals", sealed(0, segmentSize, unix.F_SEAL_GROW|unix.F_SEAL_SEAL), "not sealed"},
		{"empty", sealed(0, 0, shrink), "0 bytes of memory"},
		{"short", sealed(0, segmentSize-1, shrink), "bytes of memory"},
		{"long", sealed(0, 1<<30, shrink), "bytes of memory"},
		{"huge pages", sealed(unix.MFD_HUGETLB, 0, shrink), "ordinary pages"},
		{"sealed against writing", sealed(0, segmentSize, shrink|unix.F_SEAL_WRITE), "mmap"},
		{"read-only", reopened(unix.O_RDONLY), "mmap"},
		{"only a path", reopened(unix.O_PATH), "not sealed"},
		{"device", func(t *testing.T) int { return openFD(t, "/dev/zero", unix.O_RDWR) }, "not sealed"},
		{"directory", func(t *testing.T) int { return openFD(t, t.TempDir(), unix.O_RDONLY) }, "not sealed"},
		{"file", func(t *testing.T) int {
			path := filepath.Join(t.TempDir(), "file")
			fd := openFD(t, path, unix.O_RDWR|unix.O_CREAT)
			require.NoError(t, os.Truncate(path, segmentSize))
			return fd
		}, "not sealed"},
	} {
		t.Run(c.name, func(t *testing.T) {
			m := makeOffer(t, Provider{})
			sock := m.call(t)
			sendRequest(t, sock, m.token, c.open(t))
			r, err := m.outcome()
			require.NoError(t, err)
			_, err = r.NewQP(verbs.QPConfig{})
			require.ErrorContains(t, err, c.want)
			require.Error(t, r.Accept(t.Context(), verbs.Params{}))
			requireDropped(t, sock)
		})
	}
}

func TestARequestHasOneDescriptor(t *testing.T) {
	requireNothingLeft(t)
	m, fd := makeOffer(t, Provider{}), goodMemory(t)
	for _, fds := range [][]int{{fd, fd}, {fd, fd, fd, fd, fd}} {
		sock := m.call(t)
		sendRequest(t, sock, m.token, fds...)
		requireDropped(t, sock)
	}
	sendRequest(t, m.call(t), m.token)
	_, err := m.outcome()
	require.ErrorIs(t, err, errNoDescriptor)
	require.True(t, verbs.Retryable(explainBrokenOffer(unix.ECONNRESET)), "the dialer has to try again")
}

func TestADialerThatDoesNotWaitForItsAnswerEndsTheOffer(t *testing.T) {
	requireNothingLeft(t)
	for _, next := range []func(*socket){(*socket).close, (*socket).ring} {
		var p Provider
		ask := newAsk(t, p)
		await, err := p.Offer(ask)
		require.NoError(t, err)
		o, err := p.offerIn(ask.rejection, dialerAddr, listenerAddr)
		require.NoError(t, err)
		sock := madeOffer{offer: o}.call(t)
		sendRequest(t, sock, o.token, goodMemory(t))
		next(sock)
		_, err = await(bounded(t))
		require.ErrorIs(t, err, errDialerLeft)
	}
}

// FuzzClaimOfAnOffer gives one message to a listener, and to a dialer.
func FuzzClaimOfAnOffer(f *testing.F) {
	o := &offer{token: secret{1}, proof: secret{2}}
	for kind := range messageReject + 2 {
		for _, s := range []secret{o.token, o.proof} {
			m := message{kind: kind, secret: s, Params: withReads}
			m.PrivateData = make([]byte, 63*kind)
			f.Add(m.marshal(), uint8(1))
			f.Add(m.marshal(), uint8(kind))
		}
	}
	f.Fuzz(func(t *testing.T, b []byte, descriptors uint8) {
		requireNothingLeft(t)
		b = b[:min(len(b), 2*maxHandshakeLen)]
		fd := goodMemory(t)
		deliver := func() *socket {
			from, to := socketPair(t)
			rights := unix.UnixRights([]int{fd, fd, fd}[:descriptors%4]...)
			require.NoError(t, unix.Sendmsg(from.fd, b, rights, nil, 0))
			return to
		}
		requireInOrder := func(s secret, p verbs.Params) {
			require.Equal(t, s, secret(b[4:]))
			require.LessOrEqual(t, len(p.PrivateData), maxPrivateData)
			require.LessOrEqual(t, max(p.InitiatorDepth, p.ResponderDepth), maxReadDepth)
		}
		if r, err := (Provider{}).readRequest(t.Context(), o, deliver()); err == nil {
			defer r.end()
			requireInOrder(o.token, r.Params())
			require.Equal(t, messageKind(b[1]) == messageRequest && descriptors%4 == 1, r.mapErr == nil)
		}
		if p, err := readAnswer(t.Context(), deliver(), o.proof); err == nil {
			requireInOrder(o.proof, p)
			require.Equal(t, messageAccept, messageKind(b[1]))
		}
	})
}
