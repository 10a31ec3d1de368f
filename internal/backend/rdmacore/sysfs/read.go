package sysfs

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"syscall"
)

// A reader reads several files, and keeps the first error other than that one of
// them is not there. Its user must check err before it believes an empty result.
type reader struct {
	class fs.FS
	err   error
}

func (v *Inventory) newReader() *reader { return &reader{class: v.class} }

// file returns a file's text, or "" if there is none.
func (r *reader) file(elem ...string) string {
	name := path.Join(elem...)
	b, err := fs.ReadFile(r.class, name)
	r.record(name, err)
	return strings.TrimSpace(string(b))
}

// dir returns the names in a directory, or none if there is no such directory.
func (r *reader) dir(name string) []string {
	entries, err := fs.ReadDir(r.class, name)
	r.record(name, err)
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// linkName returns the last element of a symbolic link's target, or "" if there is no link.
func (r *reader) linkName(elem ...string) string {
	name := path.Join(elem...)
	target, err := fs.ReadLink(r.class, name)
	r.record(name, err)
	if err != nil {
		return ""
	}
	return path.Base(target)
}

func (r *reader) record(name string, err error) {
	if err == nil || r.err != nil || isAbsent(err) {
		return
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	r.err = fmt.Errorf("%w: cannot read /sys/class/%s", err, name)
}

// isAbsent reports whether err means that there is nothing to read. An attribute with
// no value, such as the interface of an unused GID, gives EINVAL. One that is removed
// while it is open gives ENODEV.
func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ENODEV)
}
