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
	// The kernel passes an answer on only while it remembers the request.
	answerTimeout = 10 * time.Second
	// pollTimeout is how long Receive holds its thread before it looks for Close.
	// ibsim's descriptors do not work with Go's poller.
	pollTimeout = 100 * time.Millisecond
	// drainTimeout bounds Close's wait for answers that are still due.
	drainTimeout = time.Second
	// statLifetime is how long the subnet manager is assumed not to have moved.
	statLifetime = time.Second
	// maxMessage bounds an answer. There is no skipping one without reading it,
	// so a longer one ends the port.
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
	header    int
	noReports error

	// due counts the requests that have been neither answered nor returned.
	due    atomic.Int64
	closed atomic.Bool
	// Close takes both locks, so that no call is left with the descriptor.
	sendMu, recvMu sync.Mutex

	infoMu sync.Mutex
	info   PortInfo
	infoAt time.Time
}

// opening guards the globals that umad_open_port sets.
var opening sync.Mutex

// Open opens a port of a device such as "mlx5_0".
func Open(device string, port int) (*Port, error) {
	opening.Lock()
	defer opening.Unlock()
	info, err := Stat(device, port)
	if err != nil {
		return nil, err
	}
	l, _ := load()
	p := &Port{lib: l, device: device, number: port, info: info, infoAt: time.Now()}
	if p.fd = l.openPort(device, int32(port)); p.fd < 0 {
		return nil, fmt.Errorf("%w: cannot open the umad device of %q port %d; "+
			"load the module ib_umad, and allow reading and writing /dev/infiniband/umad*", ErrUnavailable, device, port)
	}
	p.header = int(l.size())

	// The kernel gives a port's Reports to one agent only.
	if p.agent = l.register(p.fd, mad.ClassSA, samad.ClassVersion, rmppVersion, &[2]uint64{1 << mad.MethodReport}); p.agent < 0 {
		p.noReports = fmt.Errorf("another process has those of %q port %d", device, port)
		p.agent = l.register(p.fd, mad.ClassSA, samad.ClassVersion, rmppVersion, nil)
	}
	if p.agent < 0 {
		l.closePort(p.fd)
		return nil, fmt.Errorf("%w: the kernel refused an agent on %q port %d", ErrUnavailable, device, port)
	}
	return p, nil
}

// Reports returns nil if the SA's Reports come to this Port, or else the reason.
func (p *Port) Reports() error { return p.noReports }

// stat returns the port's state, no older than age if it can be read.
func (p *Port) stat(age time.Duration) PortInfo {
	p.infoMu.Lock()
	defer p.infoMu.Unlock()
	if time.Since(p.infoAt) >= age {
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
		return nil // the kernel has acknowledged already
	}
	info := p.stat(statLifetime)
	if info.managerLID == 0 {
		return fmt.Errorf("%q port %d knows of no subnet manager", p.device, p.number)
	}
	buf := append(make([]byte, p.header, p.header+len(b)), b...)
	p.lib.setAddr(&buf[0], int32(info.managerLID), mad.QPN, int32(info.managerSL), mad.QKey)
	p.lib.setPKey(&buf[0], int32(info.partition))
	var timeout, due int64
	if !m.Method.IsResponse() {
		timeout, due = answerTimeout.Milliseconds(), 1
	}

	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	if p.closed.Load() {
		return net.ErrClosed
	}
	p.due.Add(due)
	if status := p.lib.send(p.fd, p.agent, &buf[0], int32(len(b)), int32(timeout), 0); status < 0 {
		p.due.Add(-due)
		return fmt.Errorf("sending on %q port %d: %w", p.device, p.number, syscall.Errno(-status))
	}
	return nil
}

// Receive waits for a message from the SA.
func (p *Port) Receive() ([]byte, error) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	for !p.closed.Load() {
		if b, err := p.read(pollTimeout); b != nil || err != nil && err != errQuiet {
			return b, err
		}
	}
	return nil, net.ErrClosed
}

var errQuiet = errors.New("nothing arrived")

// read returns the next message, or nil if it is not one to pass on.
func (p *Port) read(timeout time.Duration) ([]byte, error) {
	if p.lib.poll(p.fd, int32(timeout.Milliseconds())) < 0 { // or a signal came
		return nil, errQuiet
	}
	for length := int32(mad.Size); ; {
		buf := make([]byte, p.header+int(length))
		status := p.lib.recv(p.fd, &buf[0], &length, 0)
		switch errno := syscall.Errno(-status); {
		case status >= 0:
			return p.accept(buf[:min(len(buf), p.header+int(length))]), nil
		case errno == syscall.EAGAIN || errno == syscall.EINTR:
			return nil, errQuiet
		case errno != syscall.ENOSPC || p.header+int(length) <= len(buf) || length > maxMessage:
			return nil, fmt.Errorf("receiving on %q port %d: %w", p.device, p.number, errno)
		}
		// The message is still queued, and length is now its own.
	}
}

// accept returns the MAD in buf, unless it is a request of ours that timed out
// or a Report that is not the subnet manager's.
func (p *Port) accept(buf []byte) []byte {
	b := buf[p.header:]
	h, err := mad.ParseHeader(b)
	returned := binary.NativeEndian.Uint32(buf[statusOffset:]) != 0
	if returned || samad.Method(h.Method).IsResponse() {
		p.due.Add(-1)
	}
	if err != nil || returned {
		return nil
	}
	from := int(binary.BigEndian.Uint16(buf[lidOffset:]))
	if h.Method == mad.MethodReport && from != p.stat(statLifetime).managerLID {
		return nil // a new manager's Report comes again, once the port is known to have it
	}
	return b
}

// Close makes Receive return net.ErrClosed, and frees the port.
func (p *Port) Close() error {
	p.sendMu.Lock()
	already := p.closed.Swap(true)
	p.sendMu.Unlock()
	if already {
		return nil
	}
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	// ibsim's library crashes the process when a MAD comes for a closed port.
	for start := time.Now(); time.Since(start) < drainTimeout; {
		if _, err := p.read(pollTimeout / 10); err != nil && (err != errQuiet || p.due.Load() <= 0) {
			break
		}
	}
	p.lib.closePort(p.fd)
	return nil
}
