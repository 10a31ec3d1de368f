package udplink

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/base/timerfd"
)

// NewTimer implements softib.TimerPort. The goroutine ends when the timer is stopped.
func (p *port) NewTimer(f func()) softib.Timer {
	t := timerfd.New()
	if t == nil {
		return nil
	}
	go func() {
		for t.Wait() {
			f()
		}
	}()
	return t
}
