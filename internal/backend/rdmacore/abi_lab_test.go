//go:build lab

package rdmacore

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A layout names a Go structure's C twin. Go allocates those that are whole, so
// they must be no smaller.
type layout struct {
	goType reflect.Type
	cName  string
	whole  bool
}

var layouts = []layout{
	{reflect.TypeFor[ibvDevice](), "ibv_device", false},
	{reflect.TypeFor[ibvContext](), "ibv_context", false},
	{reflect.TypeFor[ibvDeviceAttr](), "ibv_device_attr", true},
	{reflect.TypeFor[ibvPortAttr](), "ibv_port_attr", true},
	{reflect.TypeFor[ibvGIDEntry](), "ibv_gid_entry", true},
	{reflect.TypeFor[ibvCompChannel](), "ibv_comp_channel", false},
	{reflect.TypeFor[ibvMR](), "ibv_mr", false},
	{reflect.TypeFor[ibvQP](), "ibv_qp", false},
	{reflect.TypeFor[ibvSGE](), "ibv_sge", true},
	{reflect.TypeFor[ibvSendWR](), "ibv_send_wr", true},
	{reflect.TypeFor[ibvRecvWR](), "ibv_recv_wr", true},
	{reflect.TypeFor[ibvWC](), "ibv_wc", true},
	{reflect.TypeFor[ibvQPInitAttr](), "ibv_qp_init_attr", true},
	{reflect.TypeFor[ibvAHAttr](), "ibv_ah_attr", true},
	{reflect.TypeFor[ibvQPAttr](), "ibv_qp_attr", true},
	{reflect.TypeFor[ibvAsyncEvent](), "ibv_async_event", true},
	{reflect.TypeFor[ibvSAPathRec](), "ibv_sa_path_rec", false},
	{reflect.TypeFor[ibvPathData](), "ibv_path_data", true},
	{reflect.TypeFor[rdmaEventChannel](), "rdma_event_channel", false},
	{reflect.TypeFor[rdmaCMID](), "rdma_cm_id", false},
	{reflect.TypeFor[rdmaConnParam](), "rdma_conn_param", true},
	{reflect.TypeFor[rdmaCMEvent](), "rdma_cm_event", false},
}

func (l layout) claims(t *testing.T) (claims []string) {
	for field := range l.goType.Fields() {
		if field.Name == "_" {
			continue
		}
		require.NotEmpty(t, field.Tag.Get("c"), "%v.%s has no tag", l.goType, field.Name)
		for member := range strings.SplitSeq(field.Tag.Get("c"), ",") {
			claims = append(claims,
				fmt.Sprintf("offsetof(struct %s, %s) == %d", l.cName, member, field.Offset),
				fmt.Sprintf("sizeof(((struct %s *)0)->%s) == %d", l.cName, member, field.Type.Size()))
		}
	}
	relation := "=="
	switch {
	case l.cName == "ibv_port_attr": // it has room for newer releases
		relation = "<="
	case !l.whole:
		relation = ">="
	}
	return append(claims, fmt.Sprintf("sizeof(struct %s) %s %d", l.cName, relation, l.goType.Size()))
}

// TestLabABI has the C compiler check all that abi.go declares.
func TestLabABI(t *testing.T) {
	file, err := parser.ParseFile(token.NewFileSet(), "abi.go", nil, parser.ParseComments)
	require.NoError(t, err)
	var claims, declared, listed []string
	for node := range ast.Preorder(file) {
		switch spec := node.(type) {
		case *ast.TypeSpec:
			if _, ok := spec.Type.(*ast.StructType); ok {
				declared = append(declared, spec.Name.Name)
			}
		case *ast.ValueSpec:
			if name := spec.Names[0].Name; !strings.HasPrefix(name, "vendor") { // TestLabDevice has those
				require.NotNil(t, spec.Comment, "%s does not name its C constant", name)
				claims = append(claims, fmt.Sprintf("(%s) == (%s)", strings.TrimSpace(spec.Comment.Text()), types.ExprString(spec.Values[0])))
			}
		}
	}
	for _, l := range layouts {
		claims, listed = append(claims, l.claims(t)...), append(listed, l.goType.Name())
	}
	require.ElementsMatch(t, declared, listed)

	compile := func(claims ...string) (string, error) {
		source := "#include <stddef.h>\n#include <infiniband/sa.h>\n#include <rdma/rdma_cma.h>\n"
		for _, claim := range claims {
			source += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", claim)
		}
		cmd := exec.Command("cc", "-fsyntax-only", "-xc", "-")
		cmd.Stdin = strings.NewReader(source)
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	out, err := compile(claims...)
	require.NoError(t, err, out)
	t.Log(len(claims), "claims hold")
	out, _ = compile("sizeof(struct ibv_sge) == 15")
	require.Contains(t, out, "static assertion failed")
}
