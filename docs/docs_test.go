// Package docs holds the manual, and the tests that keep it true to the code.
package docs

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// read returns the text of the project's files with the given extension, by path.
func read(t *testing.T, extension string) map[string]string {
	texts := make(map[string]string)
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if entry != nil && entry.IsDir() && entry.Name() == ".git" {
			return fs.SkipDir
		}
		if err == nil && filepath.Ext(path) == extension {
			var text []byte
			text, err = os.ReadFile(path)
			texts[path] = strings.ReplaceAll(string(text), "\r\n", "\n")
		}
		return err
	}))
	require.NotEmpty(t, texts)
	return texts
}

// squeeze takes the layout out of code.
func squeeze(code string) string { return strings.Join(strings.Fields(code), " ") }

// parseSample checks that code is whole declarations or whole statements.
func parseSample(code string) error {
	_, err := parser.ParseFile(token.NewFileSet(), "", "package p\n"+code, 0)
	if err != nil {
		_, err = parser.ParseFile(token.NewFileSet(), "", "package p\nfunc _() {\n"+code+"}", 0)
	}
	return err
}

// Each block of Go is whole, and is taken from a file that is compiled.
func TestCodeIsCompiled(t *testing.T) {
	var code strings.Builder
	for _, text := range read(t, ".go") {
		code.WriteString(squeeze(text))
	}
	for page, text := range read(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			assert.True(t, strings.Contains(code.String(), squeeze(block[1])), "%s has code that no Go file has:\n%s", page, block[1])
			assert.NoError(t, parseSample(block[1]), "%s has code that is cut short:\n%s", page, block[1])
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages := read(t, ".md")
	for page, text := range pages {
		text = regexp.MustCompile("(?s)```.*?```").ReplaceAllString(text, "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(text, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, page) && link[2] != "" {
				assert.Regexp(t, `(?mi)^#+ `+strings.ReplaceAll(link[2], "-", "[ ,-]+")+`$`, pages[target], "%s links to a heading that %s lacks", page, target)
			}
		}
	}
}

func TestREADMEListsEveryPage(t *testing.T) {
	pages := read(t, ".md")
	for page := range pages {
		if filepath.Dir(page) == filepath.Join("..", "docs") {
			assert.Contains(t, pages[filepath.Join("..", "README.md")], "(docs/"+filepath.Base(page)+")")
		}
	}
}

// A page may name only tests, benchmarks and internal paths that exist.
func TestNamesExist(t *testing.T) {
	var code strings.Builder
	for _, text := range read(t, ".go") {
		code.WriteString(text)
	}
	for page, text := range read(t, ".md") {
		for _, name := range regexp.MustCompile(`\b(Test|Benchmark|Fuzz)[A-Z]\w+`).FindAllString(text, -1) {
			// TestConn is golang.org/x/net's.
			defined := name == "TestConn" || strings.Contains(code.String(), "\nfunc "+name)
			assert.True(t, defined, "%s names %s, which no Go file has", page, name)
		}
		for _, path := range regexp.MustCompile(`(\binternal|\.ci)/[\w/.-]*\w`).FindAllString(text, -1) {
			_, err := os.Stat(filepath.Join("..", path))
			assert.NoError(t, err, page)
		}
	}
}
