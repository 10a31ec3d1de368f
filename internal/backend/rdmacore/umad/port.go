//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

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
	// managerMaxAge is how long the subnet manager is assumed not to have moved.
	managerMaxAge = time.Second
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

	// manager is read again when it is older than managerMaxAge. managerReadAt is when
	// that last began, in Unix nanoseconds.
	manager       atomic.Pointer[managerAddress]
	managerReadAt atomic.Int64
	// needsGRH means that the port sends nothing without a global route header.
	needsGRH atomic.Bool
}

// openMu guards the globals that umad_open_port sets.
var openMu sync.Mutex

// Open opens a port of a device such as "mlx5_0".
func Open(device string, port int) (*Port, error) {
	manager, err := readManagerAddress(devices, device, port)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	l, err := load()
	if err != nil {
		return nil, err
	}
	p := &Port{lib: l, device: device, number: port}
	p.manager.Store(&manager)
	p.managerReadAt.Store(time.Now().UnixNano())
	if err := p.open(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return p, nil
}

func (p *Port) String() string { return fmt.Sprintf("port %d of %s", p.number, p.device) }

// open opens the port's umad device, and registers an agent for the SA's class.
func (p *Port) open() error {
	openMu.Lock()
	defer openMu.Unlock()
	l := p.lib
	var errno syscall.Errno
	p.fd, errno = l.check(func() int32 { return l.openPort(p.device, int32(p.number)) })
	switch errno {
	case 0:
	case syscall.EACCES, syscall.EPERM:
		return fmt.Errorf("%w; allow reading and writing /dev/infiniband/umad*", errno)
	case syscall.ENOENT:
		return fmt.Errorf("/dev/infiniband has no umad device for %v", p)
	case syscall.EOPNOTSUPP, syscall.EINVAL:
		// libibumad gives these for any failure to read that directory.
		return fmt.Errorf("%v is not in /sys/class/infiniband_mad, or that cannot be read; "+
			"is the module ib_umad loaded?", p)
	default:
		return fmt.Errorf("%w, opening the umad device of %v", errno, p)
	}
	p.header = int(l.size())

	register := func(methods *[2]uint64) (int32, syscall.Errno) {
		return l.check(func() int32 { return l.register(p.fd, mad.ClassSA, samad.ClassVersion, rmppVersion, methods) })
	}
	p.agent, errno = register(&[2]uint64{1 << mad.MethodReport})
	if errno == syscall.EINVAL { // the kernel gives a port's Reports to one agent only
		p.reportsErr = fmt.Errorf("another process has those of %v", p)
		p.agent, errno = register(nil)
	}
	if errno != 0 {
		l.closePort(p.fd)
		return fmt.Errorf("%w, registering an agent on %v", errno, p)
	}
	return nil
}

// Reports returns nil if the SA's Reports come to this Port, or else the reason.
func (p *Port) Reports() error { return p.reportsErr }

// currentManager returns the subnet manager's address. One caller reads it again if it
// is old, and the others do not wait for that. If it cannot be read, the old one stays.
func (p *Port) currentManager() *managerAddress {
	now, readAt := time.Now().UnixNano(), p.managerReadAt.Load()
	if time.Duration(now-readAt).Abs() >= managerMaxAge && p.managerReadAt.CompareAndSwap(readAt, now) {
		if manager, err := readManagerAddress(devices, p.device, p.number); err == nil {
			p.manager.Store(&manager)
		}
	}
	return p.manager.Load()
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
	manager := p.currentManager()
	if manager.lid == 0 {
		return fmt.Errorf("%v knows of no subnet manager", p)
	}
	buf := append(make([]byte, p.header, p.header+len(b)), b...)
	p.lib.setAddr(&buf[0], int32(manager.lid), mad.QPN, int32(manager.serviceLevel), mad.QKey)
	p.lib.setPKey(&buf[0], int32(manager.partition))
	isRequest := !m.Method.IsResponse()

	// A virtual function's port refuses a packet without a GRH. Only a verbs context could
	// tell that in advance.
	if !p.needsGRH.Load() {
		if err := p.write(buf, isRequest); !errors.Is(err, syscall.EINVAL) {
			return err
		}
	}
	buf[hasGRHOffset] = 1
	buf[hopLimitOffset] = 1 // the SA is in this subnet
	copy(buf[gidOffset:], manager.gid[:])
	if err := p.write(buf, isRequest); err != nil {
		return err
	}
	p.needsGRH.Store(true)
	return nil
}

// write gives the kernel a buffer that holds a header and a MAD.
func (p *Port) write(buf []byte, isRequest bool) error {
	var timeout, requests int64
	if isRequest {
		timeout = responseTimeout.Milliseconds()
		requests = 1
	}
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	if p.closed.Load() {
		return net.ErrClosed
	}
	p.outstanding.Add(requests)
	_, errno := p.lib.check(func() int32 {
		return p.lib.send(p.fd, p.agent, &buf[0], int32(len(buf)-p.header), int32(timeout), 0)
	})
	if errno != 0 {
		p.outstanding.Add(-requests)
		return fmt.Errorf("%w, on %v", errno, p)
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
			return nil, fmt.Errorf("%w, receiving on %v", errno, p)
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
	if h.Method == mad.MethodReport && from != p.currentManager().lid {
		return nil // a new manager sends its Report again, and by then its address is known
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
