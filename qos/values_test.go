package qos_test

import (
	"testing"
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestParseLatency(t *testing.T) {
	const us = time.Microsecond
	checkParser(t, qos.ParseLatency, map[string]time.Duration{
		"20us": 20 * us, "20µs": 20 * us, "20 μs": 20 * us, "20 usec": 20 * us, "1.5 MS": 1500 * us,
		"2 milliseconds": 2000 * us, "1 second": time.Second, "1m30s": 90 * time.Second, "0": 0,
		"20\u202fµs": 20 * us, "20 micros": 20 * us,
	}, map[string]string{
		"20": "a unit", "-1ms": "a unit", "\u22121ms": "a unit", "1 0ms": "a unit", "": "a unit",
		"2 miliseconds": `did you mean "2milliseconds"?`, "1,5ms": "decimal point",
	})
}

func TestParseDomainsReadsAnd(t *testing.T) {
	checkParser(t, qos.ParseDomains, map[string]qos.Domains{
		"port and switch": "port,switch", "Port, Rack, AND pdu": "pdu,port,rack", "and,port": "and,port", "or": "or",
	}, map[string]string{"port and": `stray word "and"`, "port or switch": `stray word "or"`})
}
