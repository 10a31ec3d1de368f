// Package api lists the module's public API. Its test compares that list with
// api.txt, so that the API cannot shrink or grow by accident.
package api

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

var publicPackages = []string{"conn", "conn/debugpage", "pathsel", "qos", "provider", "provider/*", "transfer"}

// List returns a sorted line for each exported name, field and method of the
// public packages of the module in the directory root.
func List(root string) ([]string, error) {
	var lines []string
	for _, pattern := range publicPackages {
		names, err := filepath.Glob(filepath.Join(root, pattern, "*.go"))
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			if strings.HasSuffix(name, "_test.go") {
				continue
			}
			file, err := parser.ParseFile(token.NewFileSet(), name, nil, 0)
			if err != nil {
				return nil, err
			}
			lines = append(lines, describeFile(file)...)
		}
	}
	slices.Sort(lines)
	// Files for different systems declare the same names.
	return slices.Compact(lines), nil
}

// A printer adds a line to the list.
type printer func(format string, args ...any)

func describeFile(file *ast.File) []string {
	var lines []string
	emit := func(format string, args ...any) {
		lines = append(lines, file.Name.Name+": "+fmt.Sprintf(format, args...))
	}
	ast.FileExports(file)
	for _, decl := range file.Decls {
		switch decl := decl.(type) {
		case *ast.FuncDecl:
			describeFunc(decl, emit)
		case *ast.GenDecl:
			describeGroup(decl, emit)
		}
	}
	return lines
}

func describeFunc(decl *ast.FuncDecl, emit printer) {
	if decl.Recv == nil {
		emit("func %s%s", decl.Name, signature(decl.Type))
		return
	}
	receiver := types.ExprString(decl.Recv.List[0].Type)
	if ast.IsExported(strings.TrimPrefix(receiver, "*")) {
		emit("method (%s) %s%s", receiver, decl.Name, signature(decl.Type))
	}
}

// describeGroup describes a type, const or var declaration.
func describeGroup(decl *ast.GenDecl, emit printer) {
	// A constant without a value repeats the type and value of the one before it.
	var value string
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
				emit("%s %s%s", decl.Tok, name, strings.ReplaceAll(value, "iota", strconv.Itoa(i)))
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
		// The count is recorded because a new method breaks other implementations.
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

// signature leaves out the names of parameters and results, which are free to change.
func signature(f *ast.FuncType) string {
	return typeList(f.Params) + typeList(f.Results)
}

func typeList(fields *ast.FieldList) string {
	if fields == nil {
		return ""
	}
	var kinds []string
	for _, field := range fields.List {
		for range max(len(field.Names), 1) {
			kinds = append(kinds, types.ExprString(field.Type))
		}
	}
	return "(" + strings.Join(kinds, ", ") + ")"
}
