package stream

import (
	"io"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// CopyFrom sends what r gives until io.EOF. An error of r's comes back as
// readErr. Once a copy has proved long enough to repay a registration, r reads
// straight into memory that the device sends from.
func (c *Conn) CopyFrom(r io.Reader) (total int64, readErr, writeErr error) {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	for tried := c.direct; ; {
		if !tried && total >= absorb {
			tried = true
			if region := c.borrow(); region != nil {
				n, readErr, writeErr := c.readInto(region, r)
				return total + n, readErr, writeErr
			}
		}
		n, err := r.Read(s[:])
		if n > 0 {
			n, writeErr = c.Write(s[:n])
			total += int64(n)
		}
		if err != nil || writeErr != nil {
			return total, unlessEOF(err), writeErr
		}
	}
}

func unlessEOF(err error) error {
	if err == io.EOF {
		return nil
	}
	return err
}

// readPieces is the number of buffers that take turns in readInto.
const readPieces = 4

// borrow returns registered memory for readInto, or nil.
func (c *Conn) borrow() *verbs.Region {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.err != nil {
		return nil
	}
	return c.account.alloc(readPieces*maxStaged, 0)
}

// readInto copies from r through region, and frees it. Other writers may come
// between its reads.
func (c *Conn) readInto(region *verbs.Region, r io.Reader) (total int64, readErr, writeErr error) {
	defer func() {
		c.driver.Lock()
		defer c.driver.Unlock()
		c.stage.retire(region, c.sends.signaled, &c.sends)
	}()
	var inUse [readPieces]mark
	for i := 0; ; i = (i + 1) % readPieces {
		piece := region.Buf[i*maxStaged:][:maxStaged]
		n, err := r.Read(piece)
		if n > 0 {
			n, writeErr = c.writeRegistered(region, piece[:n], &inUse[i], &inUse[(i+1)%readPieces])
			total += int64(n)
		} else {
			i += readPieces - 1
		}
		if err != nil || writeErr != nil {
			return total, unlessEOF(err), writeErr
		}
	}
}

// writeRegistered sends p and stores its mark in this. It returns when the send
// queue has reached next.
func (c *Conn) writeRegistered(region *verbs.Region, p []byte, this, next *mark) (int, error) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if err := c.driver.Enter(&c.writer); err != nil {
		return 0, err
	}
	defer c.leave(&c.writer)
	c.parts[0] = p
	n, err := c.send(c.parts[:1], len(p), region)
	*this = c.sends.signaled
	for err == nil && !c.sends.reached(*next) {
		if err = c.writable(); err == nil {
			c.driver.Wait()
		}
	}
	return n, err
}
