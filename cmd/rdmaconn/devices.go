package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A devicesReport is the JSON of devices.
type devicesReport struct {
	Providers []providerReport `json:"providers"`
}

// A providerReport is one provider's ports, or why it has none.
type providerReport struct {
	Provider string         `json:"provider"`
	Devices  []deviceReport `json:"devices"`
	Error    string         `json:"error,omitempty"`
}

type deviceReport struct {
	Name      string       `json:"name"`
	Port      int          `json:"port"`
	Interface string       `json:"interface,omitempty"`
	Up        bool         `json:"up"`
	MTU       int          `json:"mtu,omitempty"`
	Rate      int64        `json:"rate_bits_per_second,omitempty"`
	NUMANode  *int         `json:"numa_node,omitempty"`
	Addrs     []netip.Addr `json:"addresses"`
}

func newDevices(providers []provider.Provider) *cobra.Command {
	var flags connFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the ports that this host can use",
		Long: `devices lists the ports that this host can use, in the order in which their
providers are tried, and says why a provider has none. A software back end's
ports are the network interfaces. MTU is the largest payload of one packet.
Shared memory is listed last, but a stream to this host prefers it to the rest.`,
		Example: `  rdmaconn devices
  rdmaconn devices --backend adapter --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			reports := []providerReport{}
			for _, p := range flags.among(providers) {
				reports = append(reports, reportProvider(p))
			}
			if asJSON {
				return writeJSON(cmd.OutOrStdout(), devicesReport{reports})
			}
			return writeDevices(cmd.OutOrStdout(), reports)
		},
	}
	flags.addNetwork(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the list as JSON")
	return cmd
}

func reportProvider(p provider.Provider) providerReport {
	r := providerReport{Provider: verbs.Name(p), Devices: []deviceReport{}}
	devices, err := p.Devices()
	if err != nil {
		r.Error = err.Error()
	}
	for _, d := range devices {
		r.Devices = append(r.Devices, deviceReport{
			Name: d.Name, Port: d.Port, Interface: d.Interface, Up: d.Up, MTU: d.MTU, Rate: int64(d.Rate),
			NUMANode: numaNumber(d.NUMANode), Addrs: append([]netip.Addr{}, d.Addrs...),
		})
	}
	return r
}

func writeDevices(w io.Writer, reports []providerReport) error {
	rows := [][]string{{"PROVIDER", "DEVICE", "PORT", "INTERFACE", "STATE", "MTU", "RATE", "NUMA", "ADDRESSES"}}
	for _, r := range reports {
		for _, d := range r.Devices {
			rows = append(rows, deviceRow(r.Provider, d))
		}
	}
	text := "There are no devices.\n"
	if len(rows) > 1 {
		text = table(rows)
	}
	if slices.ContainsFunc(reports, func(r providerReport) bool { return r.Error != "" }) {
		text += "\nUnavailable:\n"
	}
	for _, r := range reports {
		if r.Error != "" {
			text += fmt.Sprintf("  %s: %s\n", r.Provider, oneLine(r.Error))
		}
	}
	_, err := io.WriteString(w, text)
	return err
}

func deviceRow(provider string, d deviceReport) []string {
	state, mtu, rate, node := "down", absent, absent, absent
	if d.Up {
		state = "up"
	}
	if d.MTU > 0 {
		mtu = fmt.Sprint(d.MTU)
	}
	if d.Rate > 0 {
		rate = qos.Rate(d.Rate).String()
	}
	if d.NUMANode != nil {
		node = fmt.Sprint(*d.NUMANode)
	}
	addrs := cmp.Or(joinStrings(d.Addrs, " "), absent)
	return []string{provider, d.Name, fmt.Sprint(d.Port), cmp.Or(d.Interface, absent), state, mtu, rate, node, addrs}
}
