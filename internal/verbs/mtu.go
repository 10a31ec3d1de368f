package verbs

import (
	"bytes"
	"strconv"
)

// mtuPrefix begins as a stream's refusal with no reason does. See [BusyData].
const mtuPrefix = "RDMC\x01\x00rdmaconn: largest MTU "

// MTUData returns the private data of a rejection that tells a dialer the largest
// MTU that the listener's interface carries.
func MTUData(mtu int) []byte { return strconv.AppendInt([]byte(mtuPrefix), int64(mtu), 10) }

// ParseMTUData returns the MTU in [MTUData], which may be padded with zeros.
func ParseMTUData(data []byte) (mtu int, ok bool) {
	digits, ok := bytes.CutPrefix(bytes.TrimRight(data, "\x00"), []byte(mtuPrefix))
	n, err := strconv.ParseUint(string(digits), 10, 16)
	if !ok || err != nil {
		return 0, false
	}
	return int(n), true
}
