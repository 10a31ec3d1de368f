package regions

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A countingDomain counts the registrations that are open.
type countingDomain struct {
	softmem.Domain
	open int
}

func (d *countingDomain) Register(buf []byte, access verbs.Access) (*verbs.Region, error) {
	r, err := d.Domain.Register(buf, access)
	if err != nil {
		return nil, err
	}
	d.open++
	deregister := r.Close
	r.Close = func() error {
		d.open--
		return deregister()
	}
	return r, nil
}

func newTestMapper() (*Mapper, *countingDomain) {
	device := new(countingDomain)
	caps := verbs.Caps{Limits: verbs.Limits{MaxSegments: 2, MaxReadSegments: 1, MaxInline: 8}}
	lock := new(sync.Mutex)
	lock.Lock()
	mapper := NewMapper(&Domain{verbs: device}, caps, lock)
	return &mapper, device
}

func mustUnmap(t *testing.T, p *Mapper, m *Mapping) {
	p.Unmap(m, 0)
	require.NoError(t, m.Unused.Close())
}

func mustMap(t *testing.T, p *Mapper, op verbs.Op, bufs ...[]byte) *Mapping {
	t.Helper()
	m := new(Mapping)
	m.Set(nil, bufs)
	require.NoError(t, p.MapMayUnlock(m, op))
	return m
}

func TestMapPrefersTheCheapestWay(t *testing.T) {
	p, device := newTestMapper()
	region, err := NewOwner(p.domain).Alloc(100)
	require.NoError(t, err)

	require.True(t, mustMap(t, p, verbs.OpSend, make([]byte, 8)).Inline)
	require.Equal(t, region.verbs.LocalKey, mustMap(t, p, verbs.OpSend, region.Bytes()[50:]).Segments[0].Key)
	require.Equal(t, 1, device.open)

	small := mustMap(t, p, verbs.OpSend, []byte("more than "), []byte("inline"))
	require.NotNil(t, small.bounce)
	require.Equal(t, "more than inline", string(small.Segments[0].Buf))

	large := mustMap(t, p, verbs.OpSend, make([]byte, bounceSize+1))
	require.Nil(t, large.bounce)
	require.Equal(t, 3, device.open)
	mustUnmap(t, p, large)
	require.Equal(t, 2, device.open)
}

func TestUnmapCopiesOnlyWhatWasReceived(t *testing.T) {
	p, _ := newTestMapper()
	buf := []byte("....")
	m := mustMap(t, p, verbs.OpRead, buf[:2], buf[2:])
	copy(m.Segments[0].Buf, "abcd")
	p.Unmap(m, 3)
	require.Equal(t, "abc.", string(buf))
}

func TestBounceBuffersAreBounded(t *testing.T) {
	p, device := newTestMapper()
	// A Read has one segment here, so each of these needs a bounce buffer.
	mappings := []*Mapping{mustMap(t, p, verbs.OpRead, make([]byte, bounceSize), make([]byte, 1))}
	for range 2 * maxBounceBuffers {
		mappings = append(mappings, mustMap(t, p, verbs.OpRead, make([]byte, 1), make([]byte, 1)))
	}
	for _, m := range mappings {
		mustUnmap(t, p, m)
	}
	require.Equal(t, maxBounceBuffers, device.open)
	require.NoError(t, p.Close().Close())
	require.Zero(t, device.open)
}

func TestOnlyAReadsOwnMemoryIsOpenToThePeer(t *testing.T) {
	p, device := newTestMapper()
	p.caps.Quirks.ReadSinkNeedsRemoteWrite = true
	// openBytes returns how many bytes the peer can write with the key of m.
	openBytes := func(r *Region) int {
		lease, err := device.Lease(r.verbs.RemoteKey, r.verbs.Addr, len(r.buf), verbs.RemoteWrite)
		if err != nil {
			return 0
		}
		lease.Release()
		return len(r.buf)
	}
	region, err := NewOwner(p.domain).Alloc(4 * bounceSize)
	require.NoError(t, err)

	large := mustMap(t, p, verbs.OpRead, region.Bytes()[1:][:bounceSize+1])
	sink := large.acquired[0]
	require.Equal(t, bounceSize+1, openBytes(sink))
	require.Zero(t, openBytes(region))
	mustUnmap(t, p, large)
	require.Zero(t, openBytes(sink))

	for _, bufs := range [][][]byte{{region.Bytes()[:1]}, {make([]byte, 1)}, {make([]byte, bounceSize), make([]byte, 1)}} {
		m := mustMap(t, p, verbs.OpRead, bufs...)
		require.Positive(t, openBytes(m.bounce))
		mustUnmap(t, p, m)
	}
	for _, op := range []verbs.Op{verbs.OpSend, verbs.OpRecv} {
		require.Zero(t, openBytes(mustMap(t, p, op, make([]byte, 100)).bounce), "the buffer of a Read was used again")
	}
}
