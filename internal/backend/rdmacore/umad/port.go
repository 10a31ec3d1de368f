//go:build linux && (cgo || rdmadevice)

package umad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

const (
	// responseTimeout is how long the kernel remembers a request. It drops a
	// response that comes later.
	responseTimeout = 10 * time.Second
	// pollTimeout is how long Receive holds its thread before it checks for Close.
	// ibsim's descriptors do not work with Go's poller.
	pollTimeout = 100 * time.Millisecond
	// drainTimeout bounds Close's wait for outstanding responses.
	drainTimeout = time.Second
	// statMaxAge is how long the subnet manager is assumed not to have moved.
	statMaxAge = time.Second
	// maxMessage bounds a response. A message cannot be skipped without reading
	// it, so a longer one makes the port unusable.
	maxMessage = 64 << 20

	rmppVersion = 1
)

// A Port exchanges MADs with the SA of one port's subnet. It is an sa.Transport.
type Port struct {
	lib       *library
	device    string
	number    int
	fd, agent int32
	// header is the size of what comes before each MAD in a buffer.
	header int
	// reportsErr says why the SA's Reports do not come to this Port, if they do not.
	reportsErr error

	// outstanding counts the requests that have had no response and have not timed out.
	outstanding atomic.Int64
	closed      atomic.Bool
	// Close takes both locks, so that no call is using the descriptor when it closes.
	sendMu, recvMu sync.Mutex

	infoMu sync.Mutex
	info   PortInfo
	infoAt time.Time
}

// openMu guards the globals that umad_open_port sets.
var openMu sync.Mutex

// Open opens a port of a device such as "mlx5_0".
func Open(device string, port int) (*Port, error) {
	openMu.Lock()
	defer openMu.Unlock()
	info, err := Stat(device, port)
	if err != nil {
		return nil, err
	}
	l, _ := load()
	p := &Port{lib: l, device: device, number: port, info: info, infoAt: time.Now()}
	p.fd = l.openPort(device, int32(port))
	if p.fd < 0 {
		return nil, fmt.Errorf("%w: cannot open the umad device of %q port %d; "+
			"load the module ib_umad, and allow reading and writing /dev/infiniband/umad*", ErrUnavailable, device, port)
	}
	p.header = int(l.size())

	// The kernel gives a port's Reports to one agent only.
	methods := &[2]uint64{1 << mad.MethodReport}
	p.agent = l.register(p.fd, mad.ClassSA, samad.ClassVersion, rmppVersion, methods)
	if p.agent < 0 {
		p.reportsErr = fmt.Errorf("another process has those of %q port %d", device, port)
		p.agent = l.register(p.fd, mad.ClassSA, samad.ClassVersion, rmppVersion, nil)
	}
	if p.agent < 0 {
		l.closePort(p.fd)
		return nil, fmt.Errorf("%w: the kernel refused an agent on %q port %d", ErrUnavailable, device, port)
	}
	return p, nil
}

// Reports returns nil if the SA's Reports come to this Port, or else the reason.
func (p *Port) Reports() error { return p.reportsErr }

// stat returns the port's state. It reads the state again if it is older than
// maxAge, and keeps the old one if that fails.
func (p *Port) stat(maxAge time.Duration) PortInfo {
	p.infoMu.Lock()
	defer p.infoMu.Unlock()
	if time.Since(p.infoAt) >= maxAge {
		if info, err := Stat(p.device, p.number); err == nil {
			p.info = info
		}
		p.infoAt = time.Now()
	}
	return p.info
}

// Send sends one MAD to the SA.
func (p *Port) Send(b []byte) error {
	m, err := samad.Parse(b)
	if err != nil {
		return err
	}
	if m.RMPP.Flags&samad.Active != 0 {
		return nil // an RMPP acknowledgement, which the kernel has already sent
	}
	info := p.stat(statMaxAge)
	if info.managerLID == 0 {
		return fmt.Errorf("%q port %d knows of no subnet manager", p.device, p.number)
	}
	buf := append(make([]byte, p.header, p.header+len(b)), b...)
	p.lib.setAddr(&buf[0], int32(info.managerLID), mad.QPN, int32(info.managerSL), mad.QKey)
	p.lib.setPKey(&buf[0], int32(info.partition))
	var timeout, requests int64
	if !m.Method.IsResponse() {
		timeout = responseTimeout.Milliseconds()
		requests = 1
	}

	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	if p.closed.Load() {
		return net.ErrClosed
	}
	p.outstanding.Add(requests)
	if status := p.lib.send(p.fd, p.agent, &buf[0], int32(len(b)), int32(timeout), 0); status < 0 {
		p.outstanding.Add(-requests)
		return fmt.Errorf("sending on %q port %d: %w", p.device, p.number, syscall.Errno(-status))
	}
	return nil
}

// Receive waits for a message from the SA.
func (p *Port) Receive() ([]byte, error) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	for !p.closed.Load() {
		b, err := p.readLocked(pollTimeout)
		if b != nil || (err != nil && err != errNoMessage) {
			return b, err
		}
	}
	return nil, net.ErrClosed
}

var errNoMessage = errors.New("nothing arrived")

// readLocked returns the next message, or nil if filter drops it. It needs p.recvMu.
func (p *Port) readLocked(timeout time.Duration) ([]byte, error) {
	if p.lib.poll(p.fd, int32(timeout.Milliseconds())) < 0 { // it timed out, or a signal came
		return nil, errNoMessage
	}
	length := int32(mad.Size)
	for {
		buf := make([]byte, p.header+int(length))
		status := p.lib.recv(p.fd, &buf[0], &length, 0)
		switch errno := syscall.Errno(-status); {
		case status >= 0:
			return p.filter(buf[:min(len(buf), p.header+int(length))]), nil
		case errno == syscall.EAGAIN || errno == syscall.EINTR:
			return nil, errNoMessage
		case errno != syscall.ENOSPC || p.header+int(length) <= len(buf) || length > maxMessage:
			return nil, fmt.Errorf("receiving on %q port %d: %w", p.device, p.number, errno)
		}
		// The message is still queued, and recv has set length to its size.
	}
}

// filter returns the MAD in buf. It returns nil for a request that the kernel has
// handed back after a timeout, and for a Report that is not the subnet manager's.
func (p *Port) filter(buf []byte) []byte {
	b := buf[p.header:]
	h, err := mad.ParseHeader(b)
	timedOut := binary.NativeEndian.Uint32(buf[statusOffset:]) != 0
	if timedOut || samad.Method(h.Method).IsResponse() {
		p.outstanding.Add(-1)
	}
	if err != nil || timedOut {
		return nil
	}
	from := int(binary.BigEndian.Uint16(buf[lidOffset:]))
	if h.Method == mad.MethodReport && from != p.stat(statMaxAge).managerLID {
		return nil // a new manager sends its Report again, and by then stat will name it
	}
	return b
}

// Close makes Receive return net.ErrClosed, and frees the port.
func (p *Port) Close() error {
	p.sendMu.Lock()
	wasClosed := p.closed.Swap(true)
	p.sendMu.Unlock()
	if wasClosed {
		return nil
	}
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	// ibsim's library crashes the process when a MAD comes for a closed port.
	for start := time.Now(); time.Since(start) < drainTimeout; {
		_, err := p.readLocked(pollTimeout / 10)
		if err != nil && (err != errNoMessage || p.outstanding.Load() <= 0) {
			break
		}
	}
	p.lib.closePort(p.fd)
	return nil
}
