package memcheck

import (
	"bufio"
	"io"
	"os"
	"runtime"
	"strconv"
	"strings"
)

// A permission is the letter for a kind of access in /proc/self/maps.
type permission string

const (
	readable permission = "r"
	writable permission = "w"
)

// mapsForbid reports whether Linux's list of mappings shows that some of the n bytes at
// start lack a permission. It is false if there is no list to read.
func mapsForbid(start uintptr, n int, need permission) bool {
	if runtime.GOOS != "linux" {
		return false // Elsewhere a file of that name says nothing of this process.
	}
	maps, err := os.Open("/proc/self/maps")
	if err != nil {
		return false
	}
	defer maps.Close()
	return listForbids(maps, uint64(start), uint64(start)+uint64(n), need)
}

// listForbids is mapsForbid for a list whose lines begin like "7f00-7f80 rw-p", in
// the order of their addresses.
func listForbids(list io.Reader, start, end uint64, need permission) bool {
	lines := bufio.NewScanner(list)
	for start < end && lines.Scan() {
		addresses, rest, _ := strings.Cut(lines.Text(), " ")
		permissions, _, _ := strings.Cut(rest, " ")
		fromText, toText, _ := strings.Cut(addresses, "-")
		from, fromErr := strconv.ParseUint(fromText, 16, 64)
		to, toErr := strconv.ParseUint(toText, 16, 64)
		switch {
		case fromErr != nil || toErr != nil:
			return false
		case to <= start:
			continue
		case from > start || !strings.Contains(permissions, string(need)):
			return true
		}
		start = to
	}
	return false
}
