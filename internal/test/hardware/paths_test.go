//go:build linux && (hardware || lab)

package hardware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/doctor"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// maxPaths bounds those of one listing that are dialed. It is all of an LMC of 3.
const maxPaths = 64

// eachPath lists the paths between the two addresses and no others, and passes
// data over each. describe says what to report of one, or what is wrong with it.
func (e *end) eachPath(ctx context.Context, config pathsel.Config, describe func(provider.Path) (string, error)) error {
	config.Providers, config.Source = []provider.Provider{e.adapters()}, e.Addr
	config.IgnoreAdvertised, config.Timeout = true, 10*time.Second
	paths, err := config.Enumerate(ctx, e.Network, e.target)
	if err != nil {
		return err
	}
	e.printf("%d listed for class %v, %d dialed", len(paths), config.Class, min(len(paths), maxPaths))
	var errs []error
	for _, p := range paths[:min(len(paths), maxPaths)] {
		text, err := describe(p)
		e.printf("%v: %s", p, text)
		if err = cmp.Or(err, p.Err, e.usePath(ctx, p, config.Class)); err != nil {
			errs = append(errs, fmt.Errorf("%v: %w", p, err))
		}
	}
	for _, note := range paths[0].Notes {
		e.printf("note: %s", note)
	}
	return errors.Join(errs...)
}

func (e *end) usePath(ctx context.Context, p provider.Path, class qos.Class) error {
	c, err := e.dial(ctx, &conn.Dialer{Backend: provider.Adapter, Paths: pathsel.Use(p), Class: class})
	if err != nil {
		return err
	}
	defer c.Abort()
	// The text has the device, the addresses, the LIDs and the service level.
	if got := c.Info().Path; got.String() != p.String() {
		return fmt.Errorf("the connection took %v", got)
	}
	data := conntest.Bytes(dialerSeed, 100_000)
	return exchangeBytes(c, data, data)
}

func dialPaths(ctx context.Context, e *end) error {
	return e.eachPath(ctx, pathsel.Config{FlowLabels: 2}, func(p provider.Path) (text string, err error) {
		if p.Err == nil && p.Latency.Source != qos.Measured {
			err = errors.New("its round trip was not measured")
		}
		p.Latency.Value = p.Latency.Value.Round(100 * time.Nanosecond)
		return fmt.Sprintf("MTU %d, bandwidth %v, round trip %v", p.MTU.Value, p.Bandwidth, p.Latency.Value), err
	})
}

// dialSubnetPaths checks what only the subnet administrator can say.
func dialSubnetPaths(ctx context.Context, e *end) error {
	if e.Network != "ib" {
		return notApplicable("only InfiniBand has a subnet administrator")
	}
	port, err := e.port()
	if err != nil {
		return err
	}
	if err := doctor.Look().SubnetAccess[fmt.Sprintf("%s:%d", port.Name, port.Port)]; err != nil {
		return notApplicable("this user cannot query the subnet: " + err.Error())
	}
	var errs []error
	for _, class := range append([]qos.Class{qos.DefaultClass}, classes...) {
		errs = append(errs, e.eachPath(ctx, pathsel.Config{Class: class, Probe: pathsel.ProbeNothing}, describeRoutes))
	}
	return errors.Join(errs...)
}

func describeRoutes(p provider.Path) (string, error) {
	record := p.InfiniBand
	if record == nil || record.SourceLID == 0 || record.DestinationLID == 0 {
		return "", cmp.Or(p.Err, errors.New("it has no PathRecord"))
	}
	route := func(hops []provider.Hop) string {
		var names []string
		for _, h := range hops {
			names = append(names, fmt.Sprintf("[%d]%q[%d]", h.In, h.Name, h.Out))
		}
		return cmp.Or(strings.Join(names, " "), "no switch known")
	}
	return fmt.Sprintf("P_Key %#x, MTU %d, %v; out: %s; back: %s",
		record.PartitionKey, record.MTU, record.Rate, route(record.Forward), route(record.Return)), nil
}
