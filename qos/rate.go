package qos

import (
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"sync"
)

// A Rate is a bandwidth in bits per second.
type Rate int64

// Common rates, in powers of 1000. All are in bits per second, including Bps.
const (
	Bps  Rate = 1
	Kbps      = 1000 * Bps
	Mbps      = 1000 * Kbps
	Gbps      = 1000 * Mbps
	Tbps      = 1000 * Gbps
)

// BytesPerSecond returns the rate in bytes per second.
func (r Rate) BytesPerSecond() float64 { return float64(r) / 8 }

// String returns the exact rate in the largest unit that is not above it, as in
// "2.5Gbps".
func (r Rate) String() string {
	digits, sign := strconv.FormatInt(int64(r), 10), ""
	if r < 0 {
		digits, sign = digits[1:], "-"
	}
	units := [...]string{"bps", "kbps", "Mbps", "Gbps", "Tbps"}
	power := min((len(digits)-1)/3, len(units)-1)
	point := len(digits) - 3*power
	return sign + digits[:point] + strings.TrimRight("."+digits[point:], ".0") + units[power]
}

// rateHint is the error text for a rate that is not understood at all.
const rateHint = "want a number and a unit, such as 25Gbps, 25 Gb/s or 1 GB/s"

// rateSyntax matches a number, a prefix such as "G" or "Gi", and a unit.
var rateSyntax = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(\d+\.?\d*|\.\d+)\s*([kKmMgGtT]i?)?\s*([A-Za-z/ ]*)$`)
})

// prefixWords matches a prefix that is written as a word, and captures its first letter.
var prefixWords = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)(k)ilo|(m)ega|(g)iga?|(t)era`)
})

// ParseRate reads a rate as people write it: "25Gbps", "25 Gb/s", "2.5 Gbit/s",
// "100G", "100GbE" or "10 gigabit" in bits, and "1 GB/s" or "512 MiB/s" in bytes.
// A number other than zero needs a unit.
func ParseRate(s string) (Rate, error) {
	fail := func(why string) (Rate, error) { return 0, fmt.Errorf("qos: bad rate %.64q: %s", s, why) }
	text := plainText(s)
	if len(text) > maxValueText {
		return fail("it is too long")
	}
	m := rateSyntax().FindStringSubmatch(prefixWords().ReplaceAllString(text, "$1$2$3$4"))
	if m == nil {
		return fail(unitHint(text, nil, rateHint))
	}
	value, _ := new(big.Rat).SetString(m[1]) // rateSyntax admits only valid numbers
	prefix := m[2]
	unit := strings.ReplaceAll(m[3], " ", "")

	scale := int64(1)
	switch lower := strings.ToLower(unit); {
	case unit == "" && prefix == "" && value.Sign() != 0:
		return fail(rateHint)
	case unit == "Bps", unit == "B/s", unit == "B/sec", isPerSecond(lower, "byte"):
		scale = 8
	case unit == "B", unit == "BPS", unit == "B/S":
		return fail("write b/s for bits or B/s for bytes")
	case lower == "e" && prefix != "": // as in "100GE" and "10GigE"
	case unit != "" && !isBitsPerSecond(lower):
		return fail(unitHint(text, []string{"Gbps", "Mbps", "kbps", "Tbps", "Gb/s", "Mb/s", "Gbit/s", "Mbit/s"}, rateHint))
	}
	scale *= prefixScale(prefix)
	value.Mul(value, new(big.Rat).SetInt64(scale))
	bits := new(big.Int).Quo(value.Num(), value.Denom())
	switch {
	case !bits.IsInt64():
		return fail("it is too large")
	case bits.Sign() == 0 && value.Sign() != 0:
		return fail("it is under one bit per second")
	}
	return Rate(bits.Int64()), nil
}

// prefixScale returns the factor for a prefix that rateSyntax has matched: a power of
// 1000 for one such as "G", of 1024 for one such as "Gi", and 1 for none.
func prefixScale(prefix string) int64 {
	if prefix == "" {
		return 1
	}
	base := int64(1000)
	if len(prefix) == 2 {
		base = 1024
	}
	scale := base
	for range strings.Index("kmgt", strings.ToLower(prefix[:1])) {
		scale *= base
	}
	return scale
}

// isBitsPerSecond reports whether a unit in lower case means bits per second. "be" is
// from Ethernet's names, such as "25GbE".
func isBitsPerSecond(unit string) bool {
	return unit == "bps" || unit == "be" || isPerSecond(unit, "b") || isPerSecond(unit, "bit")
}

// isPerSecond reports whether unit is thing or its plural, with or without "/s".
func isPerSecond(unit, thing string) bool {
	head, per, found := strings.Cut(unit, "/")
	return (head == thing || head == thing+"s") && (!found || per == "s" || per == "sec")
}

// MarshalText implements [encoding.TextMarshaler].
func (r Rate) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (r *Rate) UnmarshalText(text []byte) error { return unmarshal(r, text, ParseRate) }
