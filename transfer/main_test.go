package transfer_test

import (
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestMain(m *testing.M) { conntest.Main(m) }
