package simfabric

import "github.com/rdmaconn/rdmaconn/internal/backend/softib"

// Network returns the host's attachment, for sending what no stack would.
func (h *Host) Network() softib.Network { return read(h.f, &h.stack) }
