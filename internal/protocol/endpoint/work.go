package endpoint

import (
	"strconv"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An Op is a kind of [Work]. Its values are those of conn.Op.
type Op uint8

// The kinds of work.
const (
	OpSend Op = iota + 1
	OpReceive
	OpWrite
	OpRead
	OpFlush
)

var opNames = [...]string{OpSend: "send", OpReceive: "receive", OpWrite: "write", OpRead: "read", OpFlush: "flush"}

// String returns a name such as "send".
func (op Op) String() string {
	if !op.valid() {
		return "Op(" + strconv.Itoa(int(op)) + ")"
	}
	return opNames[op]
}

func (op Op) valid() bool { return OpSend <= op && op <= OpFlush }

// A Remote names a byte of a peer's memory.
type Remote struct {
	Addr uint64
	Key  uint32
}

// Work is one operation. conn.Work explains the fields. The two types must have
// the same layout, because conn passes its callers' slices without copying them.
type Work struct {
	ID           uint64
	Op           Op
	Buf          []byte
	More         [][]byte
	Remote       Remote
	Immediate    uint32
	HasImmediate bool
}

// verb returns the queue pair's operation for w.
func (w *Work) verb() verbs.Op {
	switch {
	case w.Op == OpSend && w.HasImmediate:
		return verbs.OpSendImm
	case w.Op == OpWrite && w.HasImmediate:
		return verbs.OpWriteImm
	}
	return verbsWithoutImmediate[w.Op]
}

var verbsWithoutImmediate = [...]verbs.Op{
	OpSend:    verbs.OpSend,
	OpReceive: verbs.OpRecv,
	OpWrite:   verbs.OpWrite,
	OpRead:    verbs.OpRead,
	OpFlush:   verbs.OpFlush,
}

// A Completion is the outcome of one [Work]. conn.Completion explains the fields,
// and must have the same layout.
type Completion struct {
	ID           uint64
	Op           Op
	Len          int
	Err          error
	Immediate    uint32
	HasImmediate bool
	Written      int
	Invalidated  uint32
}

// setReceived fills in what the queue pair has reported about a message.
func (c *Completion) setReceived(received *verbs.Completion) {
	c.Len = int(received.Len)
	switch received.Op {
	case verbs.OpRecvImm:
		c.Immediate = received.Imm
		c.HasImmediate = true
	case verbs.OpRecvWriteImm:
		// The bytes went to exposed memory, and not to the receive's buffer.
		c.Written = c.Len
		c.Len = 0
		c.Immediate = received.Imm
		c.HasImmediate = true
	case verbs.OpRecvInvalidate:
		c.Invalidated = received.Imm
	}
}
