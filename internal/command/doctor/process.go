package doctor

// With fewer than fewDescriptors, a server soon runs out. Go has already raised the
// soft limit to the hard one.
const fewDescriptors = 1024

// process checks the limits and the surroundings of this process.
func (h Host) process() []Finding {
	var findings []Finding
	if c := (check{name: "descriptors"}); h.Descriptors >= fewDescriptors {
		findings = append(findings, c.ok("%d", h.Descriptors))
	} else if h.Descriptors > 0 {
		findings = append(findings, c.found(Warning,
			"raise it with ulimit -n, LimitNOFILE in a systemd unit or --ulimit nofile for a container",
			"at most %d, and each connection takes one", h.Descriptors))
	}
	if h.NoNetlink != nil {
		findings = append(findings, check{name: "netlink"}.found(Note,
			"allow AF_NETLINK, as in a systemd unit's RestrictAddressFamilies",
			"%v, so paths lack their gateways and ports, and changes are noticed late", h.NoNetlink))
	}
	if len(h.Ports) == 0 {
		return findings
	}
	if h.Root {
		findings = append(findings, check{name: "user"}.found(Note,
			"start the program as its final user, and run doctor as that user",
			"root, and a program that drops its privileges after it has started cannot use adapters"))
	}
	if h.SingleThreaded {
		findings = append(findings, check{"environment", "MLX5_SINGLE_THREADED"}.found(Note,
			"unset it, and set it only for the programs that need it",
			"would let mlx5 abort a Go program, so it is turned off for all code in the process"))
	}
	return findings
}
