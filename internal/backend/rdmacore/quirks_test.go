package rdmacore

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestASocketThatEndsUnderSIWIsADisconnection(t *testing.T) {
	for d, want := range map[driver]error{driverSIW: verbs.ErrDisconnected, driverCXGB4: verbs.ErrProtocol} {
		q := quirksOf(true, d)
		assert.ErrorIs(t, completionError(&ffi.WC{Status: ffi.WCLocalOperation}, true, &q), want)
		assert.ErrorIs(t, asyncError(ffi.AsyncQPFatal, &q), want)
		assert.ErrorIs(t, asyncError(ffi.AsyncRequestError, &q), want)
		assert.ErrorIs(t, asyncError(ffi.AsyncAccessError, &q), verbs.ErrAccess)
	}
}

func TestOnlyRXEHasItsRetriesLimited(t *testing.T) {
	options := verbs.Options{Timers: qos.Timers{QP: qos.QPTimers{Retries: 7}}}
	timers, unapplied := effectiveTimers(options, RoCE, new(quirksOf(false, driverRXE)))
	assert.Equal(t, 6, timers.QP.Retries)
	assert.Equal(t, []string{"Timers.QP.Retries is not in force: rxe takes 7 to mean for ever, so it is 6"}, unapplied)

	timers, unapplied = effectiveTimers(options, RoCE, new(quirksOf(false, driverMLX5)))
	assert.Equal(t, 7, timers.QP.Retries)
	assert.Empty(t, unapplied)
}
