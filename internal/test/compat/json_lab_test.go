//go:build lab

package compat

import (
	"bytes"
	"cmp"
	"encoding/json"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This covers the keys that only other hardware or a failure would make the command
// print. Go's names play no part: each struct with JSON tags in the release needs
// a struct in the current tree that has all its keys, with their types and nesting.
func TestLabJSONIsKept(t *testing.T) {
	present := current.jsonSchemas(t)
	require.NotEmpty(t, present)
	eachRelease(t, func(t *testing.T, release tree) {
		promised := release.jsonSchemas(t)
		require.NotEmpty(t, promised)
		for _, old := range promised {
			closest := slices.MinFunc(present, func(a, b schema) int {
				return cmp.Compare(len(missing(old.facts, a.facts)), len(missing(old.facts, b.facts)))
			})
			assert.Empty(t, missing(old.facts, closest.facts),
				"the release's %s has these, and the closest match, %s, lacks them", old.name, closest.name)
		}
	})
}

// A schema describes the JSON of one struct type, with a line for each fact.
type schema struct {
	name  string
	facts []string
}

// A listedPackage is part of what go list prints.
type listedPackage struct {
	ImportPath, Dir, Export string
	GoFiles                 []string
}

// jsonSchemas describes the structs with JSON tags in all of the module's packages
// that the command imports.
func (tr tree) jsonSchemas(t *testing.T) []schema {
	listing := runGo(t, tr.dir, "list", "-buildvcs=false", "-deps", "-export", "-json", "./cmd/rdmaconn")
	exports := make(map[string]string)
	files := token.NewFileSet()
	config := types.Config{Importer: importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[path])
	})}
	var schemas []schema
	// A package is listed after those that it imports.
	decoder := json.NewDecoder(bytes.NewReader(listing))
	for decoder.More() {
		var p listedPackage
		require.NoError(t, decoder.Decode(&p))
		exports[p.ImportPath] = p.Export
		if !strings.HasPrefix(p.ImportPath, module) {
			continue
		}
		syntax := parseIfTagged(t, files, p)
		info := types.Info{Types: make(map[ast.Expr]types.TypeAndValue)}
		_, err := config.Check(p.ImportPath, files, syntax, &info)
		require.NoError(t, err)
		for expr, value := range info.Types {
			_, isLiteral := expr.(*ast.StructType)
			if isLiteral && isReport(value.Type.(*types.Struct)) {
				s := schema{name: "struct at " + files.Position(expr.Pos()).String()}
				s.addValue("", value.Type)
				schemas = append(schemas, s)
			}
		}
	}
	return schemas
}

// parseIfTagged returns the package's files, or none if it has no JSON tag.
func parseIfTagged(t *testing.T, files *token.FileSet, p listedPackage) []*ast.File {
	var syntax []*ast.File
	tagged := false
	for _, name := range p.GoFiles {
		name = filepath.Join(p.Dir, name)
		source, err := os.ReadFile(name)
		require.NoError(t, err)
		tagged = tagged || bytes.Contains(source, []byte(`json:"`))
		file, err := parser.ParseFile(files, name, source, parser.SkipObjectResolution)
		require.NoError(t, err)
		syntax = append(syntax, file)
	}
	if !tagged {
		return nil
	}
	return syntax
}

// isReport reports whether s has a JSON tag.
func isReport(s *types.Struct) bool {
	for i := range s.NumFields() {
		if jsonTag(s, i) != "" {
			return true
		}
	}
	return false
}

func jsonTag(s *types.Struct, field int) string { return reflect.StructTag(s.Tag(field)).Get("json") }

func (s *schema) add(path, fact string) { s.facts = append(s.facts, path+" "+fact) }

// addValue describes a value of type typ at path, as encoding/json prints it.
func (s *schema) addValue(path string, typ types.Type) {
	switch {
	case hasMethod(typ, "MarshalJSON"):
		s.add(path, "is printed by "+typ.String())
		return
	case hasMethod(typ, "MarshalText"):
		s.add(path, "is a string")
		return
	}
	switch typ := typ.Underlying().(type) {
	case *types.Basic:
		s.add(path, "is "+basicKind(typ))
	case *types.Pointer:
		s.addValue(path, typ.Elem())
	case *types.Slice:
		s.addValue(path+"[]", typ.Elem())
	case *types.Array:
		s.addValue(path+"[]", typ.Elem())
	case *types.Map:
		s.addValue(path+".*", typ.Elem())
	case *types.Struct:
		s.addFields(path, typ)
	}
	// An interface or a type parameter may be anything, and so promises nothing.
}

func (s *schema) addFields(path string, typ *types.Struct) {
	for i := range typ.NumFields() {
		field := typ.Field(i)
		name, optionList, _ := strings.Cut(jsonTag(typ, i), ",")
		if field.Embedded() && name == "" {
			s.addValue(path, field.Type())
			continue
		}
		if !field.Exported() || name == "-" {
			continue
		}
		key := path + "." + cmp.Or(name, field.Name())
		options := strings.Split(optionList, ",")
		_, isPointer := field.Type().Underlying().(*types.Pointer)
		optional := slices.Contains(options, "omitempty") || slices.Contains(options, "omitzero")
		s.add(key, "exists")
		if !optional {
			s.add(key, "is always printed")
		}
		if optional || !isPointer {
			s.add(key, "is not a pointer that prints as null")
		}
		if slices.Contains(options, "string") {
			s.add(key, "is a string")
		} else {
			s.addValue(key, field.Type())
		}
	}
}

func hasMethod(typ types.Type, name string) bool {
	return types.NewMethodSet(typ).Lookup(nil, name) != nil
}

func basicKind(typ *types.Basic) string {
	switch {
	case typ.Info()&types.IsBoolean != 0:
		return "a boolean"
	case typ.Info()&types.IsInteger != 0:
		return "an integer"
	case typ.Info()&types.IsString != 0:
		return "a string"
	}
	return "a number"
}
