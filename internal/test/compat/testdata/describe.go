package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// compatDescribe is compiled into the command by the compatibility suite, which
// passes it the root command just before that is executed. If COMPAT_DESCRIBE is
// set, it prints a line for each fact about the commands and flags, and exits.
func compatDescribe(root *cobra.Command) *cobra.Command {
	if os.Getenv("COMPAT_DESCRIBE") != "" {
		compatDescribeCommand(root)
		os.Exit(0)
	}
	return root
}

func compatDescribeCommand(cmd *cobra.Command) {
	fmt.Println(cmd.CommandPath())
	for _, alias := range cmd.Aliases {
		fmt.Println(cmd.CommandPath(), "has the alias", alias)
	}
	cmd.InitDefaultHelpFlag()
	cmd.InitDefaultVersionFlag()
	describe := func(f *pflag.Flag) {
		name := cmd.CommandPath() + " --" + f.Name
		fmt.Printf("%s has the default %q\n", name, f.DefValue)
		fmt.Printf("%s without a value means %q\n", name, f.NoOptDefVal)
		if f.Shorthand != "" {
			fmt.Printf("%s has the shorthand -%s\n", name, f.Shorthand)
		}
		// The type of a flag that takes one of several words lists them, and may gain more.
		for kind := range strings.SplitSeq(f.Value.Type(), "|") {
			fmt.Printf("%s takes %s\n", name, kind)
		}
	}
	cmd.LocalFlags().VisitAll(describe)
	cmd.InheritedFlags().VisitAll(describe)
	for _, child := range cmd.Commands() {
		compatDescribeCommand(child)
	}
}
