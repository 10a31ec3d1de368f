package simfabric

import "github.com/rdmaconn/rdmaconn/internal/backend/softib"

// Network returns the host's stack, so that tests can send arbitrary packets.
func (h *Host) Network() softib.Network { return readLocked(h.f, &h.stack) }
