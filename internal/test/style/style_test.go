// Package style checks the rules for statements that no linter has.
package style

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// hidesSideEffect reports whether the initializer of an if, for or switch does
// more than make a value for it to test. cond is the condition of an if, or nil.
// The linter's initClause check finds only bare calls.
func hidesSideEffect(init ast.Stmt, cond ast.Expr) bool {
	if init == nil {
		return false
	}
	assignment, ok := init.(*ast.AssignStmt)
	if !ok {
		return true
	}
	if assignment.Tok == token.DEFINE {
		// A call whose results the condition ignores is there for its effect.
		return cond != nil && isOneCall(assignment) && !testsResult(assignment, cond)
	}
	// Only the usual form "if err = f(); err != nil" may change a variable.
	return cond == nil || assignment.Tok != token.ASSIGN || !isOneCall(assignment) || !testsResult(assignment, cond)
}

func isOneCall(assignment *ast.AssignStmt) bool {
	_, isCall := assignment.Rhs[0].(*ast.CallExpr)
	return isCall && len(assignment.Rhs) == 1
}

// testsResult reports whether a statement assigns only to variables, and the
// condition uses one of them.
func testsResult(assignment *ast.AssignStmt, cond ast.Expr) bool {
	assigned := map[string]bool{}
	for _, target := range assignment.Lhs {
		name, ok := target.(*ast.Ident)
		if !ok {
			return false
		}
		assigned[name.Name] = true
	}
	for node := range ast.Preorder(cond) {
		if name, ok := node.(*ast.Ident); ok && assigned[name.Name] {
			return true
		}
	}
	return false
}

func isBareAnd(e ast.Expr) bool {
	binary, ok := e.(*ast.BinaryExpr)
	return ok && binary.Op == token.LAND
}

// fault returns what is wrong with a node, or "".
func fault(node ast.Node) string {
	hidden := false
	switch node := node.(type) {
	case *ast.IfStmt:
		hidden = hidesSideEffect(node.Init, node.Cond)
	case *ast.ForStmt:
		hidden = hidesSideEffect(node.Init, nil)
	case *ast.SwitchStmt:
		hidden = hidesSideEffect(node.Init, nil)
	case *ast.BinaryExpr:
		if node.Op == token.LOR && (isBareAnd(node.X) || isBareAnd(node.Y)) {
			return "put parentheses around && inside ||"
		}
	}
	if hidden {
		return "give the initializer a line of its own"
	}
	return ""
}

func TestStatements(t *testing.T) {
	positions := token.NewFileSet()
	files := 0
	require.NoError(t, filepath.WalkDir("../../..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(positions, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		files++
		for node := range ast.Preorder(file) {
			if text := fault(node); text != "" {
				t.Errorf("%v: %s", positions.Position(node.Pos()), text)
			}
		}
		return nil
	}))
	require.Greater(t, files, 100, "the walk did not start at the module's root")
}

func TestRules(t *testing.T) {
	for statement, allowed := range map[string]bool{
		"if err := f(); err != nil {}":      true,
		"if n, err = f(); err != nil {}":    true,
		"for i := 0; i < n; i++ {}":         true,
		"_ = a || (b && c)":                 true,
		"if f(); err != nil {}":             false,
		"if n++; n > 1 {}":                  false,
		"if s.err = f(); s.err != nil {}":   false,
		"if n = f(); err != nil {}":         false,
		"if n := f(); err != nil {}":        false,
		"for s.n = 0; s.n < 1; {}":          false,
		"switch err = f(); { case true: } ": false,
		"_ = a || b && c":                   false,
	} {
		function, err := parser.ParseExpr("func() {" + statement + "}")
		require.NoError(t, err)
		faults := ""
		for node := range ast.Preorder(function) {
			faults += fault(node)
		}
		assert.Equal(t, allowed, faults == "", statement)
	}
}
