package doctor

import (
	"errors"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	raiseMemoryLimit = "raise ulimit -l (LimitMEMLOCK in a systemd unit, --ulimit memlock for a container), " +
		"or grant CAP_IPC_LOCK"
	raiseObjectLimit = "close connections, or raise the rdma cgroup's rdma.max if it has one"
)

// shortageRemedy returns what to do if err is due to a lack of descriptors, ports, memory
// or queue pairs, here or at the listener. Otherwise it returns "".
func shortageRemedy(err error) string {
	switch refusal := stream.Refused(err); {
	case errors.Is(refusal, verbs.ErrNoMemory):
		return "on the peer, " + raiseMemoryLimit
	case errors.Is(refusal, verbs.ErrNoQueuePairs):
		return "on the peer, " + raiseObjectLimit
	case verbs.ShortageRemedy(err) != "":
		return verbs.ShortageRemedy(err)
	case errors.Is(err, verbs.ErrNoMemory):
		return raiseMemoryLimit
	case errors.Is(err, verbs.ErrNoQueuePairs):
		return raiseObjectLimit
	case errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.ENOBUFS):
		return "free some memory, or raise the cgroup's memory.max"
	}
	return ""
}
