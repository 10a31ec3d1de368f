package conntest

import (
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

// A Soak opens and ends connections in every way, and checks that the process
// then holds what it held before.
type Soak struct {
	// Setup is called for each batch of cycles, which has listeners of its own.
	Setup  func() Setup
	Cycles int
	// Fault, if not nil, is called before each cycle, from several goroutines.
	Fault func(*rand.Rand)
	// Server, if not nil, is another process's [Soak.Serve], which then takes all the cycles.
	Server *SoakServer
}

// A SoakServer has the addresses of a soak's listeners.
type SoakServer struct{ Streams, Endpoints string }

const (
	soakBatch   = 200
	soakWorkers = 4
)

// resources are what must not leak.
type resources struct {
	goroutines, descriptors int
	open, registered        int64
}

func countResources() resources {
	descriptors, _ := os.ReadDir("/proc/self/fd") // only Linux can tell
	stats := conn.ReadProcessStats()
	return resources{runtime.NumGoroutine(), len(descriptors), stats.Open, stats.RegisteredBytes}
}

func (h resources) within(limit resources) bool {
	return h.goroutines <= limit.goroutines && h.descriptors <= limit.descriptors && h.open <= limit.open &&
		h.registered <= limit.registered
}

// Run runs the soak. No other test may run meanwhile.
func (s Soak) Run(t *testing.T) {
	s.warmUp(t)
	before, whole := countResources(), 0
	for batch := range (s.Cycles + soakBatch - 1) / soakBatch {
		whole += s.batch(t, uint64(batch), min(soakBatch, s.Cycles-batch*soakBatch))
	}
	require.Greater(t, whole, s.Cycles/25, "too few cycles carried their data")

	t.Logf("%d cycles, %d of them whole", s.Cycles, whole)
	requireReleased(t, before)
}

// Serve is the listening half of Run. It serves until use returns.
func (s Soak) Serve(t *testing.T, use func(SoakServer)) {
	s.warmUp(t)
	before := countResources()
	serveSoak(t, s.Setup(), use)
	requireReleased(t, before)
}

// warmUp has the process set up what lasts, such as Go's poller and the ticker of background polling.
// That takes a cycle which is not cut short.
func (s Soak) warmUp(t *testing.T) {
	for seed := uint64(0); s.batch(t, seed, soakWorkers) == 0; seed++ {
		require.Less(t, seed, uint64(100), "no cycle has carried its data")
	}
}

func requireReleased(t *testing.T, before resources) {
	after := countResources()
	for end := time.Now().Add(waitLimit); !after.within(before) && time.Now().Before(end); after = countResources() {
		time.Sleep(10 * time.Millisecond)
	}
	require.True(t, after.within(before), "held %+v before and %+v after", before, after)
}

// batch runs n cycles, and returns how many carried all their data.
func (s Soak) batch(t *testing.T, seed uint64, n int) (whole int) {
	setup := s.Setup()
	if s.Server != nil {
		return s.dial(t, setup, *s.Server, seed, n)
	}
	serveSoak(t, setup, func(server SoakServer) { whole = s.dial(t, setup, server, seed, n) })
	return whole
}

func serveSoak(t *testing.T, setup Setup, use func(SoakServer)) {
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	defer serving.Wait()
	defer cancel()
	streams, err := setup.Listen.Listen(ctx, setup.Network, setup.Address)
	require.NoError(t, err)
	defer streams.Close()
	endpoints, err := setup.Listen.ListenEndpoint(ctx, setup.Network, setup.Address)
	require.NoError(t, err)
	defer endpoints.Close()
	serving.Go(func() {
		for c, err := streams.Accept(); err == nil; c, err = streams.Accept() {
			serving.Go(func() { serveStream(c.(*conn.Conn)) })
		}
	})
	serving.Go(func() {
		for req, err := endpoints.Next(ctx); err == nil; req, err = endpoints.Next(ctx) {
			serving.Go(func() { serveEndpoint(ctx, req) })
		}
	})
	use(SoakServer{streams.Addr().String(), endpoints.Addr().String()})
}

func (s Soak) dial(t *testing.T, setup Setup, server SoakServer, seed uint64, n int) int {
	var dialing sync.WaitGroup
	var started, whole atomic.Int64
	for worker := range uint64(soakWorkers) {
		dialing.Go(func() {
			for r := rand.New(rand.NewPCG(seed, worker)); started.Add(1) <= int64(n); {
				if s.Fault != nil {
					s.Fault(r)
				}
				if cycle(t, setup, r, server) {
					whole.Add(1)
				}
			}
		})
	}
	dialing.Wait()
	return int(whole.Load())
}

// How a cycle ends. The dialer's first byte tells the listener.
const (
	closedInOrder = iota
	dialerAborts
	listenerAborts
	closedUnread
	refused
	misusesKey
	endings
)

var soakData = Bytes(0, 96<<10)

// cycle reports whether all its data came back.
func cycle(t *testing.T, s Setup, r *rand.Rand, server SoakServer) bool {
	ending, limit := byte(r.IntN(endings)), waitLimit
	if r.IntN(8) == 0 {
		limit = time.Duration(r.ExpFloat64() * float64(300*time.Microsecond))
	}
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	// A few cycles carry enough data to make the window grow.
	data := soakData[:1+r.IntN(len(soakData))>>(r.IntN(4)*4)]
	if ending >= refused || r.IntN(4) == 0 {
		return endpointCycle(ctx, t, s, server.Endpoints, ending, data)
	}

	dialed, err := s.Dialer.DialContext(ctx, s.Network, server.Streams)
	if err != nil {
		return false
	}
	c := dialed.(*conn.Conn)
	defer c.Close()
	defer context.AfterFunc(ctx, c.Abort)()
	_, err = c.WriteBuffers(net.Buffers{{ending}, data})
	if ending == dialerAborts {
		c.Abort()
	}
	if err != nil || ending == closedUnread || c.CloseWrite() != nil {
		return false
	}
	echo, err := io.ReadAll(c)
	return err == nil && assert.Equal(t, data, echo, "an orderly end after a part of the stream")
}

func serveStream(c *conn.Conn) {
	var ending [1]byte
	_, err := io.ReadFull(c, ending[:])
	if err == nil && ending[0] != listenerAborts {
		_, err = io.Copy(c, c)
	}
	if err != nil || ending[0] == listenerAborts {
		c.Abort()
	}
	c.Close()
}

func endpointCycle(ctx context.Context, t *testing.T, s Setup, addr string, ending byte, data []byte) bool {
	cfg := conn.EndpointConfig{PrivateData: []byte{ending}, ReceiveDepth: 2}
	e, err := s.Dialer.DialEndpoint(ctx, s.Network, addr, cfg)
	if err != nil {
		return false
	}
	defer e.Close()
	// The region is left for Close to free.
	region, err := e.Alloc(len(data))
	var remote conn.Remote
	if _, bad := binary.Decode(e.PrivateData(), binary.BigEndian, &remote); err != nil || !assert.NoError(t, bad) {
		return false
	}
	switch ending {
	case misusesKey:
		remote.Key++
	case dialerAborts:
		_ = e.Post(conn.Work{Op: conn.OpRead, Buf: region.Bytes(), Remote: remote}) // to be abandoned
		e.Abort()
		return false
	}
	return e.Read(ctx, remote, region.Bytes()) == nil && assert.Equal(t, data, region.Bytes())
}

func serveEndpoint(ctx context.Context, req *conn.EndpointRequest) {
	if req.PrivateData[0] == refused {
		_ = req.Reject(nil) // the dialer may have gone
		return
	}
	e, err := req.Accept(ctx, conn.EndpointConfig{ReceiveDepth: 2, Prepare: func(e *conn.Endpoint) ([]byte, error) {
		exposed, err := e.Expose(soakData, conn.RemoteRead)
		if err != nil {
			return nil, err
		}
		return binary.Append(nil, binary.BigEndian, exposed.Remote())
	}})
	if err != nil {
		return
	}
	defer e.Close()
	if req.PrivateData[0] != listenerAborts {
		_, _ = e.Receive(ctx) // until the dialer has gone
	}
}
