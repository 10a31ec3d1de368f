//go:build lab

package compat

// releases lists the commit of each release, oldest first. It only ever grows.
var releases = []string{
	"e826a8fd5af0f500f009f15387c92712e0afd73d",
}
