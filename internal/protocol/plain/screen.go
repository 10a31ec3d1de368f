package plain

// screenSize is the most input that a screen is shown. It holds any MPA Request.
const screenSize = 1024

// Screen shows f the first input that arrives, before the application gets it. If f
// returns an error, the input is dropped and the peer is lost with that cause. Screen must
// be called before any read, on a Conn that holds no unread bytes.
func (c *Conn) Screen(f func(first []byte) error) { c.screen = f }

// screenLocked reads the first input into c.unread. If none comes, it returns the error.
func (c *Conn) screenLocked() error {
	if err := c.ended(); err != nil {
		return err
	}
	first := make([]byte, screenSize)
	n, err := c.receive(first)
	if n == 0 {
		return err
	}
	if err := c.screen(first[:n]); err != nil {
		c.markLost(err.Error())
		return c.loss() // the screen stays, so that later reads get no input either
	}
	c.screen, c.unread = nil, first[:n]
	return nil
}
