package regions

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The index finds a region whenever one covers the slice, however they overlap.
func TestIndexAgreesWithAList(t *testing.T) {
	memory := make([]byte, 1<<12)
	type span struct{ from, to int }
	spans := rapid.Custom(func(t *rapid.T) span {
		from := rapid.IntRange(0, len(memory)-1).Draw(t, "from")
		return span{from, rapid.IntRange(from+1, len(memory)).Draw(t, "to")}
	})
	rapid.Check(t, func(t *rapid.T) {
		d := &Domain{verbs: new(softmem.Domain)}
		owner := NewOwner(d)
		open := map[*Region]span{}
		var order []*Region
		t.Repeat(map[string]func(*rapid.T){
			"register": func(t *rapid.T) {
				s := spans.Draw(t, "span")
				r, err := owner.Register(memory[s.from:s.to])
				require.NoError(t, err)
				open[r] = s
				order = append(order, r)
			},
			"close": func(t *rapid.T) {
				if len(order) > 0 {
					r := order[rapid.IntRange(0, len(order)-1).Draw(t, "which")]
					require.NoError(t, r.Close())
					delete(open, r)
				}
			},
			"find": func(t *rapid.T) {
				s := spans.Draw(t, "span")
				covers := func(r *Region) bool { o, ok := open[r]; return ok && o.from <= s.from && s.to <= o.to }
				if r := d.acquire(memory[s.from:s.to], true); r == nil {
					require.False(t, slices.ContainsFunc(order, covers))
				} else {
					require.True(t, covers(r))
					r.release(new(Unused))
				}
			},
		})
		require.NoError(t, owner.Close())
		require.Empty(t, d.buckets)
	})
}

type countingFlusher struct{ flushes *int }

func (f countingFlusher) FlushReads(context.Context) error {
	*f.flushes++
	return nil
}

func TestRevokingReadRightsFlushesReads(t *testing.T) {
	d := &Domain{verbs: new(softmem.Domain)}
	flusher := countingFlusher{new(int)}
	owner := NewOwner(d)
	d.AddFlusher(flusher)
	expose := func(access verbs.Access) *Exposure {
		x, err := owner.Expose(make([]byte, 1), access)
		require.NoError(t, err)
		return x
	}
	require.NoError(t, expose(verbs.RemoteWrite).Close())
	require.Zero(t, *flusher.flushes)
	require.NoError(t, expose(verbs.RemoteRead).Close())
	require.Equal(t, 1, *flusher.flushes)
	expose(verbs.RemoteRead)
	expose(verbs.RemoteRead | verbs.RemoteWrite)
	require.NoError(t, owner.Close())
	require.Equal(t, 2, *flusher.flushes, "one for all that Close revokes")
}
