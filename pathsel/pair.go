package pathsel

import (
	"math"
	"math/bits"
)

// unknownSlots says which required slots are unknown, and for which candidates.
type unknownSlots struct {
	byCandidate []slots
	bySlot      [64]bitset
	union       slots
}

func findUnknownSlots(cs []*candidate, d *domains) unknownSlots {
	u := unknownSlots{byCandidate: make([]slots, len(cs))}
	for i, c := range cs {
		unknown := d.unknown(c)
		u.byCandidate[i] = unknown
		u.union |= unknown
		for s := unknown; s != 0; s &= s - 1 {
			bit := bits.TrailingZeros64(uint64(s))
			if u.bySlot[bit] == nil {
				u.bySlot[bit] = newBitset(len(cs))
			}
			u.bySlot[bit].set(i)
		}
	}
	return u
}

// bestPair returns two candidates that share no component of disjoint, or nil. Among
// such pairs it takes the one that shares the fewest components of preferred, where
// each unknown slot counts as one. Ties go to the best first path, and then to the
// best second path.
func bestPair(cs []*candidate, disjoint, preferred *domains) []*candidate {
	n := len(cs)
	if n < 2 {
		return nil
	}
	hard := newComponentIndex(cs, disjoint)
	soft := newComponentIndex(cs, preferred)
	unknown := findUnknownSlots(cs, preferred)
	leadElsewhere := otherListeners(cs)

	later := fullBitset(n)   // the candidates ranked after i
	partners := newBitset(n) // those of later that can be paired with i
	overlaps := counters{carry: newBitset(n)}
	var best []*candidate
	bestOverlap := math.MaxInt
	for i := 0; i < n-1 && bestOverlap > 0; i++ {
		firstWord := i / 64 // the words before it hold only candidates that are done
		later.unset(i)
		copy(partners[firstWord:], later[firstWord:])
		hard.mostUsedFirst(i)
		if !hard.removeSharing(partners, i, firstWord) {
			continue
		}
		listener := cs[i].path.Listener
		if listener != 0 && !remove(partners[firstWord:], leadElsewhere(listener)[firstWord:]) {
			continue
		}

		// Count what each other candidate shares with i.
		overlaps.reset()
		for _, id := range soft.componentsOf(i) {
			// A component that every path has cannot favour one pair over another.
			if users := soft.usersOf(id); users != nil && soft.users[id].count < n {
				overlaps.add(users, firstWord)
			}
		}
		for s := unknown.union &^ unknown.byCandidate[i]; s != 0; s &= s - 1 {
			overlaps.add(unknown.bySlot[bits.TrailingZeros64(uint64(s))], firstWord)
		}
		overlap := overlaps.least(partners, firstWord)
		overlap += bits.OnesCount64(uint64(unknown.byCandidate[i]))
		if overlap < bestOverlap {
			partner := firstWord*64 + partners[firstWord:].first()
			best = []*candidate{cs[i], cs[partner]}
			bestOverlap = overlap
		}
	}
	return best
}
