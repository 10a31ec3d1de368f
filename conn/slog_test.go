package conn_test

import (
	"log/slog"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

func TestSlogTraceHasEveryHook(t *testing.T) {
	for field, hook := range reflect.ValueOf(*conn.SlogTrace(slog.Default())).Fields() {
		require.False(t, hook.IsNil(), field.Name)
	}
}
