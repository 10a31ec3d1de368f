// Package wakeup wakes a goroutine that waits on a channel.
package wakeup

// Send sends on c unless that would block, so it does nothing if c is nil or full. Give c room
// for one value: then a receiver that is busy finds the wake-up when it next waits.
func Send(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
