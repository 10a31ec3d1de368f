package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestASocketThatEndsUnderSIWIsADisconnection(t *testing.T) {
	for siw, want := range map[bool]error{true: verbs.ErrDisconnected, false: verbs.ErrProtocol} {
		assert.ErrorIs(t, completionError(&ibvWC{status: wcLocalOperation}, true, siw), want)
		assert.ErrorIs(t, asyncError(asyncQPFatal, siw), want)
		assert.ErrorIs(t, asyncError(asyncRequestError, siw), want)
		assert.ErrorIs(t, asyncError(asyncAccessError, siw), verbs.ErrAccess)
	}
}
