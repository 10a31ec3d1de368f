package conn

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/ib"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

var systemProviders = sync.OnceValue(func() []provider.Provider {
	return []provider.Provider{
		ib.Adapters(),
		roce.Adapters(),
		iwarp.Adapters(),
		iwarp.Software(iwarp.Config{}),
		roce.Software(roce.Config{}),
		shm.New(shm.Config{}),
	}
})

// SystemProviders returns the providers that are used unless others are given,
// in the order in which they are tried: the InfiniBand, RoCE and iWARP adapters,
// software iWARP and software RoCE. Last comes shared memory, which a stream to its
// own host prefers to them all.
func SystemProviders() []provider.Provider {
	return append([]provider.Provider(nil), systemProviders()...)
}

// providersOrSystem returns given, or the system's providers if it is empty. The
// caller must not change the result.
func providersOrSystem(given []provider.Provider) []provider.Provider {
	if len(given) == 0 {
		return systemProviders()
	}
	return given
}
