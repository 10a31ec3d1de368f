package conn_test

import (
	"fmt"
	"log/slog"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestAFallbackFromAnUnusableAdapterIsLoggedWithItsReason(t *testing.T) {
	var out strings.Builder
	conn.SlogTrace(slog.New(slog.NewTextHandler(&out, nil))).Connected(conn.Info{
		FellBack: true,
		Others: []conn.Attempt{
			{Provider: rdmacore.New(rdmacore.RoCE, nil), Err: verbs.Unusable(fmt.Errorf("%w: no driver", conn.ErrNoDevice))},
			{Provider: rdmacore.New(rdmacore.IWARP, nil), Err: conn.ErrNoDevice},
		},
	})
	require.Regexp(t, `WARN.*fallback=.*roce/adapter.*no driver`, out.String())
	require.NotContains(t, out.String(), "iwarp/adapter")
}

func TestSlogTraceHasEveryHook(t *testing.T) {
	for field, hook := range reflect.ValueOf(*conn.SlogTrace(slog.Default())).Fields() {
		require.False(t, hook.IsNil(), field.Name)
	}
}
