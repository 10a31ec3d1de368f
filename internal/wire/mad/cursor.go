package mad

import "net/netip"

// A cursor walks a message's fields in wire order, either reading or writing
// them, so that each layout is stated once. It writes into zeroed memory.
type cursor struct {
	buf   []byte
	bit   int
	write bool
}

func (c *cursor) skip(bits int) { c.bit += bits }

// field reads or writes a big-endian number of the given width in bits.
func field[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c *cursor, v *T, width int) {
	var got uint64
	for width > 0 {
		free := 8 - c.bit%8
		n := min(free, width)
		width -= n
		mask := byte(1<<n - 1)
		shift := free - n
		if c.write {
			c.buf[c.bit/8] |= byte(uint64(*v)>>width) & mask << shift
		} else {
			got = got<<n | uint64(c.buf[c.bit/8]>>shift&mask)
		}
		c.bit += n
	}
	if !c.write {
		*v = T(got)
	}
}

func (c *cursor) flag(v *bool) {
	var bit uint8
	if *v {
		bit = 1
	}
	field(c, &bit, 1)
	if !c.write {
		*v = bit == 1
	}
}

func (c *cursor) bytes(v []byte) {
	if c.write {
		copy(c.buf[c.bit/8:], v)
	} else {
		copy(v, c.buf[c.bit/8:])
	}
	c.bit += 8 * len(v)
}

// gid reads or writes a GID. The zero Addr is all zeros, and IPv4 is mapped on the wire.
func (c *cursor) gid(v *netip.Addr) {
	raw := v.As16()
	c.bytes(raw[:])
	if !c.write && raw != [16]byte{} {
		*v = netip.AddrFrom16(raw).Unmap()
	}
}
