//go:build lab

package ffi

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

// A layout pairs a Go structure with the C structure that it mirrors. whole means
// that Go allocates it, so it must be no smaller than C's.
type layout struct {
	goType reflect.Type
	cName  string
	whole  bool
}

var layouts = []layout{
	{reflect.TypeFor[Device](), "ibv_device", false},
	{reflect.TypeFor[Context](), "ibv_context", false},
	{reflect.TypeFor[DeviceAttr](), "ibv_device_attr", true},
	{reflect.TypeFor[PortAttr](), "ibv_port_attr", true},
	{reflect.TypeFor[GIDEntry](), "ibv_gid_entry", true},
	{reflect.TypeFor[CompChannel](), "ibv_comp_channel", false},
	{reflect.TypeFor[MR](), "ibv_mr", false},
	{reflect.TypeFor[MW](), "ibv_mw", false},
	{reflect.TypeFor[MWBind](), "ibv_mw_bind", true},
	{reflect.TypeFor[QP](), "ibv_qp", false},
	{reflect.TypeFor[SGE](), "ibv_sge", true},
	{reflect.TypeFor[SendWR](), "ibv_send_wr", true},
	{reflect.TypeFor[RecvWR](), "ibv_recv_wr", true},
	{reflect.TypeFor[WC](), "ibv_wc", true},
	{reflect.TypeFor[QPInitAttr](), "ibv_qp_init_attr", true},
	{reflect.TypeFor[AHAttr](), "ibv_ah_attr", true},
	{reflect.TypeFor[QPAttr](), "ibv_qp_attr", true},
	{reflect.TypeFor[AsyncEvent](), "ibv_async_event", true},
	{reflect.TypeFor[PathRec](), "ibv_sa_path_rec", false},
	{reflect.TypeFor[PathData](), "ibv_path_data", true},
	{reflect.TypeFor[EventChannel](), "rdma_event_channel", false},
	{reflect.TypeFor[CMID](), "rdma_cm_id", false},
	{reflect.TypeFor[connParam](), "rdma_conn_param", true},
	{reflect.TypeFor[CMEvent](), "rdma_cm_event", false},
}

func (l layout) assertions(t *testing.T) (assertions []string) {
	for field := range l.goType.Fields() {
		if field.Name == "_" {
			continue
		}
		require.NotEmpty(t, field.Tag.Get("c"), "%v.%s has no tag", l.goType, field.Name)
		for member := range strings.SplitSeq(field.Tag.Get("c"), ",") {
			assertions = append(assertions,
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
	return append(assertions, fmt.Sprintf("sizeof(struct %s) %s %d", l.cName, relation, l.goType.Size()))
}

// declarations returns the structures that a file declares, and an assertion for
// each of its constants.
func declarations(t *testing.T, filename string) (structures, assertions []string) {
	file, err := parser.ParseFile(token.NewFileSet(), filename, nil, parser.ParseComments)
	require.NoError(t, err)
	for node := range ast.Preorder(file) {
		switch spec := node.(type) {
		case *ast.TypeSpec:
			if _, ok := spec.Type.(*ast.StructType); ok {
				structures = append(structures, spec.Name.Name)
			}
		case *ast.ValueSpec:
			require.NotNil(t, spec.Comment, "%s does not name its C constant", spec.Names[0].Name)
			cValue := strings.TrimSpace(spec.Comment.Text())
			assertions = append(assertions, fmt.Sprintf("(%s) == (%s)", cValue, types.ExprString(spec.Values[0])))
		}
	}
	return structures, assertions
}

// TestLabABI has the C compiler check all that the ABI files declare.
func TestLabABI(t *testing.T) {
	var assertions, declared, listed []string
	for _, filename := range []string{"abi_verbs.go", "abi_cm.go"} {
		structures, constants := declarations(t, filename)
		declared = append(declared, structures...)
		assertions = append(assertions, constants...)
	}
	for _, l := range layouts {
		assertions = append(assertions, l.assertions(t)...)
		listed = append(listed, l.goType.Name())
	}
	require.ElementsMatch(t, declared, listed)

	compile := func(assertions ...string) (string, error) {
		source := "#include <stddef.h>\n#include <infiniband/sa.h>\n#include <rdma/rdma_cma.h>\n"
		for _, assertion := range assertions {
			source += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", assertion)
		}
		cmd := exec.Command("cc", "-fsyntax-only", "-xc", "-")
		cmd.Stdin = strings.NewReader(source)
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	out, err := compile(assertions...)
	require.NoError(t, err, out)
	t.Log(len(assertions), "assertions hold")
	out, _ = compile("sizeof(struct ibv_sge) == 15")
	require.Contains(t, out, "static assertion failed")
}
