package conn

import (
	"github.com/rdmaconn/rdmaconn/internal/protocol/paced"
	"github.com/rdmaconn/rdmaconn/qos"
)

// pace caps t at rate, unless that is zero.
func pace(t transport, rate qos.Rate) transport {
	if rate <= 0 {
		return t
	}
	return paced.New(t, bytesPerSecond(rate))
}

// bytesPerSecond converts a rate, which counts bits.
func bytesPerSecond(rate qos.Rate) float64 { return float64(rate) / 8 }
