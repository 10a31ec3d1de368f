package main

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/shm"
)

// A sharedDir is the flag that gives shm.Config.Dir.
type sharedDir string

func (d *sharedDir) add(cmd *cobra.Command) {
	cmd.Flags().StringVar((*string)(d), "shm-dir", "",
		"share memory with a peer in another container that names the same `directory`")
	_ = cmd.MarkFlagDirname("shm-dir") // this fails only for a flag that does not exist
}

func (d *sharedDir) provider() provider.Provider { return shm.New(shm.Config{Dir: string(*d)}) }

// check refuses a directory that cannot be used. The library would only fall back from it.
func (d *sharedDir) check() error {
	if *d == "" {
		return nil
	}
	if _, err := d.provider().Devices(); err != nil {
		return usageError("--shm-dir: " + err.Error())
	}
	return nil
}

// apply returns a copy of providers in which shared memory has the directory.
func (d *sharedDir) apply(providers []provider.Provider) []provider.Provider {
	providers = slices.Clone(providers)
	for i, p := range providers {
		if _, isLocal := p.(verbs.LocalProvider); isLocal {
			providers[i] = d.provider()
		}
	}
	return providers
}
