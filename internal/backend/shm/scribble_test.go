//go:build linux

package shm

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"runtime/metrics"
	"sync"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// FuzzScribble plays a peer that writes anything into the shared pages, at any time. Its
// input is a script of steps. Each is the peer's, or the victim's: a bare queue pair's owner,
// or a stream's.
func FuzzScribble(f *testing.F) {
	for _, mode := range []byte{0, modeStream, modeConcurrent, modeStream | modeConcurrent} {
		for _, steps := range seedScripts {
			f.Add(mode, bytes.Join(steps, nil))
		}
		for seed := range testsize.Count(20) {
			f.Add(mode, randomScript(uint64(seed)))
		}
	}
	f.Fuzz(runScript)
}

const (
	modeStream = 1 << iota
	// modeConcurrent runs the peer's steps, the victim's and its waiting side by side.
	modeConcurrent
)

const (
	// private fills all of the victim's memory that the peer may not read. No script has it.
	private  = 0xee
	maxSteps = 200
	// maxAllocated is far above what maxSteps steps need, and far below a length that is forged.
	maxAllocated = 128 << 20
)

// A step is what to do, and its arguments.
type step [8]byte

// The first byte of a step is one of these.
const (
	stepRecord = iota
	stepMutate
	stepFlicker
	stepJump
	stepScribble
	stepControl
	stepDrain
	stepBell
	stepPunch
	// The rest are the victim's.
	stepPoll
	stepSend
	stepReceive
	stepRevoke
	stepTrim
	stepKinds
)

func (s step) kind() byte { return s[0] % stepKinds }

// length turns a byte into a small length, or one near a limit.
func length(b byte) int {
	limits := [...]int{maxShortData, minPiece, regionSize, recordsEnd - lineSize, blockSize, 40_000, 1 << 16, 1 << 20}
	if b < 128 {
		return int(b)
	}
	return limits[b>>4&7] + int(b&15) - 8
}

func do(b ...byte) []byte { return append(b, make([]byte, len(step{})-len(b))...) }

var seedScripts = [][][]byte{
	{do(stepReceive, 100), do(stepRecord, byte(kindSend), 100), do(stepPoll, 1), do(stepSend, 0, 9), do(stepDrain)},
	{do(stepRecord, byte(kindWrite), 9), do(stepPoll), do(stepRevoke), do(stepRecord, byte(kindWrite), 9), do(stepPoll)},
	{do(stepRecord, byte(kindRead), 0, 99), do(stepPoll), do(stepRevoke), do(stepRecord, byte(kindRead), 0, 99)},
	{do(stepSend, 4, 50), do(stepRecord, byte(kindResponse), 50), do(stepPoll, 3)},
	{do(stepSend, 0, 255), do(stepSend, 2, 255, 3), do(stepSend, 1, 255, 3), do(stepDrain), do(stepPoll), do(stepTrim)},
	{do(stepRecord, byte(kindWrite)+8, 5, 0, 0, 0, 0, 5), do(stepFlicker, 2, 255), do(stepPoll), do(stepReceive, 9)},
	{do(stepJump, 1), do(stepJump, 0)},
}

// randomScript returns steps whose arguments are mostly zero, so that some are in order.
func randomScript(seed uint64) []byte {
	r := rand.New(rand.NewPCG(seed, 0))
	script := make([]byte, 30*len(step{}))
	for i := range script {
		if i%len(step{}) < 3 || r.IntN(4) == 0 {
			script[i] = byte(r.Uint32())
		}
	}
	return script
}

// A victim is the end under test. Its methods report faults with t.Errorf.
type victim interface {
	// targets returns the memory that the peer knows of.
	targets() []target
	take(step)
	// waitForEnd takes what arrives until the connection fails.
	waitForEnd()
	// closeAndCheck follows all other calls.
	closeAndCheck()
}

type target struct {
	addr uint64
	key  uint32
}

func runScript(t *testing.T, mode byte, script []byte) {
	failIfHung(t)
	allocatedBefore := allocated()
	var steps []step
	script = bytes.ReplaceAll(script, []byte{private}, []byte{0})
	for ; len(script) >= len(step{}) && len(steps) < maxSteps; script = script[len(step{}):] {
		steps = append(steps, step(script))
	}
	open := newQPVictim
	if mode&modeStream != 0 {
		open = newStreamVictim
	}
	concurrent := mode&modeConcurrent != 0
	v, peer := open(t, concurrent)
	s := &scribbler{rawPeer: peer, targets: v.targets(), concurrent: concurrent, last: peer.out.block[:]}
	run := func(peers, victims bool) {
		for _, step := range steps {
			if step.kind() < stepPoll && peers {
				s.take(step)
			} else if step.kind() >= stepPoll && victims {
				v.take(step)
			}
		}
	}

	var waiting, working sync.WaitGroup
	if concurrent {
		waiting.Go(v.waitForEnd)
		working.Go(func() { run(false, true) })
	}
	run(true, !concurrent)
	working.Wait()
	// Whatever the pages now hold, the victim must get to the end of it.
	peer.sock.close()
	if !concurrent {
		v.waitForEnd()
	}
	waiting.Wait()
	v.closeAndCheck()

	for _, part := range peer.touched() {
		require.False(t, bytes.Contains(part, privateBytes[:6]), "private memory is in the shared pages")
	}
	require.Less(t, allocated()-allocatedBefore, uint64(maxAllocated))
}

var privateBytes = bytes.Repeat([]byte{private}, 2<<20)

func isPrivate(b []byte) bool { return bytes.Equal(b, privateBytes[:len(b)]) }

func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// A scribbler takes the peer's steps.
type scribbler struct {
	*rawPeer
	targets    []target
	concurrent bool
	// last begins with the newest record.
	last []byte
}

func (s *scribbler) take(arg step) {
	switch arg.kind() {
	case stepRecord:
		s.record(arg)
	case stepMutate:
		s.last[arg[1]%lineSize] = arg[2]
	case stepFlicker:
		// A value that is checked and then read again can change in between.
		for i := 0; s.concurrent && i < 20_000; i++ {
			flip(&s.last[int(arg[1])%headerSize], arg[2])
		}
	case stepJump:
		s.last = s.out.block[s.out.offset:]
		headerAt(s.out.block, s.out.offset).publish(&header{kind: kindJump, imm: uint32(arg[1]) | uint32(arg[2])<<24})
		if arg[1] < blockCount {
			s.out.index, s.out.block, s.out.offset = int(arg[1]), s.memory.block(dialer, int(arg[1])), 0
		}
	case stepScribble:
		block := s.memory.block(side(arg[1]&1), int(arg[1]>>1))
		copy(block[int(arg[2])*lineSize+int(arg[3]%lineSize):], arg[4:])
	case stepControl:
		const words = int(unsafe.Sizeof(control{})) / 8
		values := [...]uint64{uint64(arg[4]), uint64(arg[4]) << 32, math.MaxUint64 - uint64(arg[4]&15)}
		at := ringSize + (int(arg[1]&1)*words+int(arg[2])%words)*8
		binary.NativeEndian.PutUint64(s.memory[at:], values[int(arg[3])%len(values)])
	case stepDrain:
		s.drain()
	case stepBell:
		s.sock.ring()
	case stepPunch:
		_ = s.punch(ringSize+int(int8(arg[1]))*4096, (1+int(arg[2]))*4096) // the kernel may lack it
	}
}

//go:noinline
func flip(b *byte, bits byte) { *b ^= bits }

// record writes a record that is in order if most of its arguments are zero.
func (s *scribbler) record(arg step) {
	to := s.targets[int(arg[4]&15)%len(s.targets)]
	size := length(arg[2])
	h := header{kind: kind(arg[1] & 7), flags: arg[1] >> 3, key: to.key, left: size + length(arg[3])}
	h.addr = to.addr + uint64(length(arg[5])) - uint64(arg[4]>>4)
	// A stream has its opcode in the top bits, a flag in bit 16, and a length or a code below.
	h.imm = uint32(arg[6]&0xe0)<<24 | uint32(arg[6]&0x1f)<<16 + uint32(length(arg[7]))
	if h.kind == kindRead {
		size = 0
	}
	for {
		data, ok := s.out.reserve(size)
		if !ok {
			return
		}
		s.last = s.out.block[s.out.offset:]
		s.post(h, size)
		size -= len(data)
		h.addr += uint64(len(data))
		h.left -= len(data)
		if size == 0 {
			break
		}
	}
	if s.concurrent {
		s.sock.ring()
	}
}

const (
	guardSize  = 64
	regionSize = 3000
)

// A guarded is a buffer with private bytes on each side, which are within its capacity.
type guarded []byte

func newGuarded(size int) guarded { return bytes.Clone(privateBytes[:size+2*guardSize]) }

func (g guarded) buf() []byte { return g[guardSize : len(g)-guardSize] }

func (g guarded) isIntact() bool {
	return isPrivate(g[:guardSize]) && isPrivate(g[len(g)-guardSize:])
}

// segments returns the buffer in two parts.
func (g guarded) segments() []verbs.Segment {
	b := g.buf()
	return []verbs.Segment{{Buf: b[:len(b)/3]}, {Buf: b[len(b)/3:]}}
}

// toSend is what victims send the end of. A byte that is sent from beyond it is private.
var toSend = func() []byte {
	b := newGuarded(length(255)).buf()
	clear(b)
	return b
}()
