// Package api holds the list of the public API, and keeps it from shrinking.
package api

import (
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var add = flag.Bool("add", false, "add what is new to api.txt")

func TestAPIOnlyGrows(t *testing.T) {
	text, err := os.ReadFile("api.txt")
	require.NoError(t, err)
	promised := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	present := list(t)
	for _, line := range promised {
		assert.True(t, slices.Contains(present, line), "gone or changed: %s", line)
	}
	if *add && !t.Failed() {
		require.NoError(t, os.WriteFile("api.txt", []byte(strings.Join(present, "\n")+"\n"), 0o666))
		return
	}
	for _, line := range present {
		assert.True(t, slices.Contains(promised, line), "new, and to be recorded with -add: %s", line)
	}
}

// list has a line for each exported name, field and method of the public packages.
func list(t *testing.T) (lines []string) {
	for _, pattern := range []string{"conn", "pathsel", "qos", "provider", "provider/*"} {
		names, err := filepath.Glob("../../../" + pattern + "/*.go")
		require.NoError(t, err)
		for _, name := range names {
			if strings.HasSuffix(name, "_test.go") {
				continue
			}
			file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
			require.NoError(t, err)
			ast.FileExports(file)
			for _, decl := range file.Decls {
				describe(decl, func(format string, args ...any) {
					lines = append(lines, file.Name.Name+": "+fmt.Sprintf(format, args...))
				})
			}
		}
	}
	slices.Sort(lines)
	return slices.Compact(lines)
}

type printer func(format string, args ...any)

func describe(decl ast.Decl, emit printer) {
	switch decl := decl.(type) {
	case *ast.FuncDecl:
		if decl.Recv == nil {
			emit("func %s%s", decl.Name, signature(decl.Type))
		} else if owner := types.ExprString(decl.Recv.List[0].Type); ast.IsExported(strings.TrimPrefix(owner, "*")) {
			emit("method (%s) %s%s", owner, decl.Name, signature(decl.Type))
		}
	case *ast.GenDecl:
		var value string // which later constants repeat
		for i, spec := range decl.Specs {
			switch spec := spec.(type) {
			case *ast.TypeSpec:
				describeType(spec, emit)
			case *ast.ValueSpec:
				if decl.Tok == token.CONST && spec.Values != nil {
					value = " = " + types.ExprString(spec.Values[0])
					if spec.Type != nil {
						value = " " + types.ExprString(spec.Type) + value
					}
				}
				for _, name := range spec.Names {
					emit("%s %s%s", decl.Tok, name, strings.ReplaceAll(value, "iota", fmt.Sprint(i)))
				}
			}
		}
	}
}

func describeType(spec *ast.TypeSpec, emit printer) {
	var members *ast.FieldList
	switch t := spec.Type.(type) {
	case *ast.StructType:
		emit("type %s struct", spec.Name)
		members = t.Fields
	case *ast.InterfaceType:
		emit("type %s interface of %d methods", spec.Name, len(t.Methods.List))
		members = t.Methods
	default:
		emit("type %s %s", spec.Name, types.ExprString(t))
		return
	}
	for _, member := range members.List {
		kind := types.ExprString(member.Type)
		if f, ok := member.Type.(*ast.FuncType); ok {
			kind = "func" + signature(f)
		}
		for _, name := range member.Names {
			emit("member %s.%s %s", spec.Name, name, kind)
		}
	}
}

// signature leaves out the names of parameters, which are free to change.
func signature(f *ast.FuncType) (s string) {
	for _, fields := range []*ast.FieldList{f.Params, f.Results} {
		if fields == nil {
			continue
		}
		var kinds []string
		for _, field := range fields.List {
			kinds = append(kinds, slices.Repeat([]string{types.ExprString(field.Type)}, max(len(field.Names), 1))...)
		}
		s += "(" + strings.Join(kinds, ", ") + ")"
	}
	return s
}
