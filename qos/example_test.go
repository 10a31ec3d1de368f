package qos_test

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

func ExampleParseRequirements() {
	need, err := qos.ParseRequirements("latency <= 20us, bandwidth >= 25 Gb/s, survive = port + rack")
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(need)
	// Output: max-latency=20us min-bandwidth=25Gbps survive=port,rack
}

// A subnet manager's usual packet lifetime makes a failure take 17 s to notice.
func ExampleAckExponent() {
	t := qos.AckExponent(18)
	timers := qos.QPTimers{AckTimeout: qos.Timeout(t), Retries: 7}
	fmt.Println(t, timers.AckTimeout.Round(10*time.Millisecond), (timers.GiveUp() - timers.AckTimeout).Round(time.Second))
	// Output: 19 2.15s 15s
}
