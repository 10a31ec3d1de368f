//go:build linux

package shm

import (
	"bytes"
	"os"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// waitLimit bounds every wait. It is generous, for emulated machines.
const waitLimit = 50 * time.Second

func socketPair(t *testing.T) (a, b *socket) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	a, b = newSocket(fds[0]), newSocket(fds[1])
	t.Cleanup(a.close)
	t.Cleanup(b.close)
	return a, b
}

// A rawPeer is the dialer's end of a connection, which a test works by hand. It has a mapping
// of its own, and keeps the memory's descriptor.
type rawPeer struct {
	sock   *socket
	memory segment
	fd     int
	out    writer
	in     reader
}

// newRawPeer returns a peer, and the request that the listener would have from it.
func newRawPeer(t *testing.T) (*rawPeer, *request) {
	ours, theirs := socketPair(t)
	p := &rawPeer{sock: ours}
	var err error
	p.memory, p.fd, err = newSegment()
	require.NoError(t, err)
	t.Cleanup(func() {
		p.memory.unmap()
		closeFD(p.fd)
	})
	p.out.init(p.memory, dialer)
	p.in.init(p.memory, listener)

	r := &request{offer: &offer{}, params: withReads, sock: theirs}
	r.memory, err = mapSegment(p.fd)
	require.NoError(t, err)
	return p, r
}

var withReads = verbs.Params{InitiatorDepth: 4, ResponderDepth: 4}

// openWithRawPeer returns an open queue pair, and its peer.
func openWithRawPeer(t *testing.T) (*qp, *rawPeer) {
	p, r := newRawPeer(t)
	q, err := r.NewQP(verbs.QPConfig{SendDepth: 1024, RecvDepth: 1024})
	require.NoError(t, err)
	t.Cleanup(func() { q.Close() })
	require.NoError(t, r.Accept(t.Context(), withReads))
	_, err = readAnswer(t.Context(), p.sock, secret{})
	require.NoError(t, err)
	return q.(*qp), p
}

// post adds one record with size bytes of ones, or as many as fit in the block.
// It reports whether the ring had room.
func (p *rawPeer) post(h header, size int) bool {
	data, ok := p.out.reserve(size)
	if ok {
		copy(data, ones)
		h.size = len(data)
		p.out.publish(&h)
	}
	return ok
}

var ones = bytes.Repeat([]byte{1}, blockSize)

// drain takes the records that have arrived, at most a ringful, and returns their data's size.
func (p *rawPeer) drain() (size int) {
	var h header
	for i, err := 0, error(nil); i < ringSize/lineSize && err == nil && p.in.peek(&h); i++ {
		if h.kind == kindJump {
			err = p.in.jump(&h)
			continue
		}
		var data []byte
		data, err = p.in.take(&h)
		size += len(data)
	}
	return size
}

// touched returns the parts of the memory that take pages.
func (p *rawPeer) touched() (parts [][]byte) {
	for end := int64(0); ; {
		start, err := unix.Seek(p.fd, end, unix.SEEK_DATA)
		if err != nil {
			return parts
		}
		end, _ = unix.Seek(p.fd, start, unix.SEEK_HOLE) // the file's end counts as a hole
		parts = append(parts, p.memory[start:end])
	}
}

func (p *rawPeer) punch(offset, size int) error {
	return unix.Fallocate(p.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(offset), int64(size))
}

// failIfHung ends the process, with every goroutine's stack, unless t ends in time.
func failIfHung(t *testing.T) {
	timer := time.AfterFunc(waitLimit, func() { panic(t.Name() + " hangs") })
	t.Cleanup(func() { timer.Stop() })
}

// waitForFailure calls Wait until it fails, and returns the error.
func waitForFailure(q *qp) (err error) {
	for err == nil {
		_, err = q.Wait(make([]verbs.Completion, 8))
	}
	return err
}

// holdings are what a handshake must not leave behind.
type holdings struct {
	descriptors, mappings int
	offers                int64
}

func countHoldings(t *testing.T) holdings {
	descriptors, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return holdings{len(descriptors), strings.Count(string(maps), "memfd:"), openOffers.Load()}
}

func (h holdings) within(limit holdings) bool {
	return h.descriptors <= limit.descriptors && h.mappings <= limit.mappings && h.offers <= limit.offers
}

// requireNothingLeft checks that the process holds no more after t's later cleanups than it
// does now. t must not be parallel.
func requireNothingLeft(t *testing.T) {
	gcPercent := debug.SetGCPercent(-1) // a collection would close a file that had been dropped
	before := countHoldings(t)
	t.Cleanup(func() {
		defer debug.SetGCPercent(gcPercent)
		// Software iWARP closes its sockets in the background.
		after := countHoldings(t)
		for end := time.Now().Add(waitLimit); !after.within(before) && time.Now().Before(end); after = countHoldings(t) {
			time.Sleep(10 * time.Millisecond)
		}
		require.True(t, after.within(before), "held %+v before, and %+v after", before, after)
	})
}
