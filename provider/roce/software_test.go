package roce

import (
	"io/fs"
	"net/netip"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
)

type unreadable struct{}

func (unreadable) Open(string) (fs.File, error) { return nil, syscall.EMFILE }

func TestAdapterOfAnAddress(t *testing.T) {
	withDriver := func(driver string) fs.FS {
		class := fstest.MapFS{
			"infiniband/dev0/node_type":                 {Data: []byte("1: CA\n")},
			"infiniband/dev0/ports/1/link_layer":        {Data: []byte("Ethernet\n")},
			"infiniband/dev0/ports/1/gids/0":            {Data: []byte("::ffff:192.0.2.1\n")},
			"infiniband/dev0/ports/1/gid_attrs/ndevs/0": {Data: []byte("eth0\n")},
		}
		if driver != "" {
			class["infiniband/dev0/device/driver"] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../" + driver)}
		}
		return class
	}
	for name, test := range map[string]struct {
		class fs.FS
		want  udplink.Adapter
	}{
		"mlx5":       {withDriver("mlx5_core"), udplink.Adapter{Name: "dev0", TakesPort: true}},
		"bnxt_re":    {withDriver("bnxt_en"), udplink.Adapter{Name: "dev0"}},
		"rxe":        {withDriver(""), udplink.Adapter{}},
		"unreadable": {unreadable{}, udplink.Adapter{}},
	} {
		got := adapterIn(sysfs.New(test.class))("eth0", netip.MustParseAddr("192.0.2.1"))
		require.Equal(t, test.want, got, name)
	}
}
