package udplink

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/base/timerfd"
)

// NewTimer implements softib.TimerPort.
func (p *port) NewTimer(ring func()) softib.Timer {
	t := timerfd.New()
	if t == nil {
		return nil
	}
	go func() {
		for t.Wait() {
			ring()
		}
	}()
	return t
}
