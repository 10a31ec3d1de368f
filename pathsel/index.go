package pathsel

// A componentIndex says which candidates depend on which components.
type componentIndex struct {
	cs      []*candidate
	domains *domains
	users   []users // by component id
	// scratch holds the bitset of a component that has few users.
	scratch bitset
}

// users are the candidates that depend on one component. They are a bitset if there
// are many and a list if there are few, which keeps the index no larger than the paths.
// A single user is only counted.
type users struct {
	count  int
	dense  bitset
	sparse []int32
}

// add records that candidate i, of n, is a user. u.count is already the total.
func (u *users) add(i, n int) {
	switch {
	case u.count == 1:
	case u.count*128 < n:
		if u.sparse == nil {
			u.sparse = make([]int32, 0, u.count)
		}
		u.sparse = append(u.sparse, int32(i))
	default:
		if u.dense == nil {
			u.dense = newBitset(n)
		}
		u.dense.set(i)
	}
}

func newComponentIndex(cs []*candidate, d *domains) *componentIndex {
	x := &componentIndex{cs: cs, domains: d, users: make([]users, len(d.components)), scratch: newBitset(len(cs))}
	for i := range cs {
		for _, id := range x.componentsOf(i) {
			x.users[id].count++
		}
	}
	for i := range cs {
		for _, id := range x.componentsOf(i) {
			x.users[id].add(i, len(cs))
		}
	}
	return x
}

func (x *componentIndex) componentsOf(i int) []int32 { return x.domains.componentsOf(x.cs[i]) }

// mostUsedFirst moves candidate i's most used component to the front of its list. That
// one is the likeliest to rule out all partners at once.
func (x *componentIndex) mostUsedFirst(i int) {
	ids := x.componentsOf(i)
	for j, id := range ids {
		if x.users[id].count > x.users[ids[0]].count {
			ids[0], ids[j] = id, ids[0]
		}
	}
}

// usersOf returns a component's users, or nil if it has only one. The next call
// may overwrite the result.
func (x *componentIndex) usersOf(id int32) bitset {
	u := &x.users[id]
	if u.sparse == nil {
		return u.dense
	}
	clear(x.scratch)
	for _, i := range u.sparse {
		x.scratch.set(int(i))
	}
	return x.scratch
}

// removeSharing removes from b the candidates that share a component with candidate i,
// and reports whether any remain. It ignores the words before firstWord.
func (x *componentIndex) removeSharing(b bitset, i, firstWord int) bool {
	for _, id := range x.componentsOf(i) {
		if users := x.usersOf(id); users != nil && !remove(b[firstWord:], users[firstWord:]) {
			return false
		}
	}
	return true
}

// otherListeners returns a function that gives the candidates known to lead to a
// different listener than its argument. It caches its first results.
func otherListeners(cs []*candidate) func(listener uint64) bitset {
	const maxCached = 64
	known := make(map[uint64]bitset)
	return func(listener uint64) bitset {
		if b, ok := known[listener]; ok {
			return b
		}
		b := newBitset(len(cs))
		for i, c := range cs {
			if other := c.path.Listener; other != 0 && other != listener {
				b.set(i)
			}
		}
		if len(known) < maxCached {
			known[listener] = b
		}
		return b
	}
}
