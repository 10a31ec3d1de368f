package paced

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
)

// rate makes the largest piece 6 bytes.
const rate = 1000

// A loopback is a Stream that takes no time, and reads what was written to it.
type loopback struct {
	Stream
	data       bytes.Buffer
	closedWith closing.Options
}

func (l *loopback) Read(b []byte) (int, error)       { return l.data.Read(b) }
func (l *loopback) Write(b []byte) (int, error)      { return l.data.Write(b) }
func (l *loopback) SetReadDeadline(time.Time) error  { return nil }
func (l *loopback) SetWriteDeadline(time.Time) error { return nil }
func (l *loopback) Abort()                           {}

func (l *loopback) CloseWith(o closing.Options) error {
	l.closedWith = o
	return nil
}

func TestCloseReportsACallThatWaitsForTheRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		under := new(loopback)
		s := New(under, rate)
		go func() { _, _ = s.Write(make([]byte, 10*rate)) }() // Close ends it
		synctest.Wait()
		require.NoError(t, s.CloseWith(closing.Options{Linger: time.Second}))
		require.Equal(t, closing.Options{Linger: time.Second, InterruptedWrite: true}, under.closedWith)
	})
}

func TestEachDirectionKeepsToTheRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(new(loopback), rate)
		data := strings.Repeat("0123456789", rate)

		start := time.Now()
		n, readErr, writeErr := s.CopyFrom(strings.NewReader(data))
		require.NoError(t, errors.Join(readErr, writeErr))
		require.EqualValues(t, len(data), n)
		require.InDelta(t, 10, time.Since(start).Seconds(), 0.01)

		// The reader has been idle, which earns it only a short burst.
		start = time.Now()
		var got strings.Builder
		_, readErr, writeErr = s.CopyTo(&got)
		require.NoError(t, errors.Join(readErr, writeErr))
		require.Equal(t, data, got.String())
		require.InDelta(t, 10, time.Since(start).Seconds(), 0.03)
	})
}

func TestConcurrentWritesDoNotMix(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		under := new(loopback)
		s := New(under, rate)
		var writers sync.WaitGroup
		for _, letter := range []string{"a", "b"} {
			writers.Go(func() {
				half := []byte(strings.Repeat(letter, 50))
				_, err := s.WriteBuffers([][]byte{half, half})
				assert.NoError(t, err)
			})
			synctest.Wait()
		}
		writers.Wait()
		require.Equal(t, strings.Repeat("a", 100)+strings.Repeat("b", 100), under.data.String())
	})
}

func TestWaitsEndAtOnce(t *testing.T) {
	for name, test := range map[string]struct {
		end  func(Stream)
		want error
	}{
		"Close": {func(s Stream) { _ = s.CloseWith(closing.Options{}) }, net.ErrClosed},
		"Abort": {Stream.Abort, net.ErrClosed},
		"deadline": {func(s Stream) {
			_ = s.SetReadDeadline(time.Now())
			_ = s.SetWriteDeadline(time.Now())
		}, os.ErrDeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				under := new(loopback)
				s := New(under, rate)
				start := time.Now()
				time.AfterFunc(time.Second, func() { test.end(s) })
				n, err := s.Write(make([]byte, 10*rate))
				require.ErrorIs(t, err, test.want)
				require.Equal(t, time.Second, time.Since(start))
				require.Equal(t, under.data.Len(), n)

				_, err = s.Write(nil)
				require.ErrorIs(t, err, test.want)
				_, err = s.Read(make([]byte, 1))
				require.ErrorIs(t, err, test.want)
			})
		})
	}
}

func TestCopySaysWhichSideFailed(t *testing.T) {
	errBroken := errors.New("broken")
	n, readErr, writeErr := Copy(io.Discard, io.MultiReader(strings.NewReader("abc"), iotest.ErrReader(errBroken)))
	require.EqualValues(t, 3, n)
	require.Equal(t, errBroken, readErr)
	require.NoError(t, writeErr)

	r, w := io.Pipe()
	r.CloseWithError(errBroken)
	_, readErr, writeErr = Copy(w, strings.NewReader("abc"))
	require.NoError(t, readErr)
	require.Equal(t, errBroken, writeErr)
}
