package pathsel

import "math/bits"

// A bitset is a set of candidates, with a bit for each in order of rank. It compares
// one candidate with 64 others at a time, so that thousands of paths take only
// milliseconds.
type bitset []uint64

func newBitset(n int) bitset { return make(bitset, (n+63)/64) }

// fullBitset returns the set of all n candidates.
func fullBitset(n int) bitset {
	b := newBitset(n)
	for i := range n {
		b.set(i)
	}
	return b
}

func (b bitset) set(i int) { b[uint(i)/64] |= 1 << (uint(i) % 64) }

func (b bitset) unset(i int) { b[uint(i)/64] &^= 1 << (uint(i) % 64) }

// first returns the lowest member, or -1.
func (b bitset) first() int {
	for w, word := range b {
		if word != 0 {
			return w*64 + bits.TrailingZeros64(word)
		}
	}
	return -1
}

// remove takes gone out of b, and reports whether anything remains.
func remove(b, gone bitset) bool {
	var rest uint64
	for w, word := range gone[:len(b)] {
		b[w] &^= word
		rest |= b[w]
	}
	return rest != 0
}

// counters holds a counter for each candidate. They are stored as one bitset for each
// binary digit, so that 64 of them are incremented at a time.
type counters struct {
	digits []bitset
	carry  bitset
	// added is the number of additions, which no counter exceeds.
	added uint
}

// reset sets every counter to zero. add clears each digit when it is next needed.
func (t *counters) reset() { t.added = 0 }

// add increments the counter of each member of b, from firstWord on.
func (t *counters) add(b bitset, firstWord int) {
	t.added++
	used := bits.Len(t.added)
	if used > len(t.digits) {
		t.digits = append(t.digits, make(bitset, len(t.carry)))
	}
	if t.added&(t.added-1) == 0 { // a power of two, so the top digit has just come into use
		clear(t.digits[used-1])
	}
	in, carry := b[firstWord:], t.carry[firstWord:]
	for _, digit := range t.digits[:used] {
		// Slices of equal length let the compiler drop the loop's bounds checks.
		digit = digit[firstWord:][:len(carry)]
		addend := in[:len(carry)]
		var carried uint64
		for w := range carry {
			d, c := digit[w], addend[w]
			digit[w], carry[w] = d^c, d&c
			carried |= d & c
		}
		if carried == 0 {
			return
		}
		in = carry
	}
}

// least narrows b to its members with the lowest count, and returns that count.
func (t *counters) least(b bitset, firstWord int) (count int) {
	for d := bits.Len(t.added) - 1; d >= 0; d-- {
		copy(t.carry[firstWord:], b[firstWord:])
		if remove(t.carry[firstWord:], t.digits[d][firstWord:]) {
			copy(b[firstWord:], t.carry[firstWord:])
		} else {
			count |= 1 << d
		}
	}
	return count
}
