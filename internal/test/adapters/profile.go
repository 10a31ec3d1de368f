//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package adapters

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// A Profile is an adapter that the layer can imitate.
type Profile struct {
	// Name is the profile's name in layer/profiles.c.
	Name string
	// Rail has the device that does the adapter's work.
	Rail lab.Rail
}

// The profiles.
var (
	MLX5       = Profile{"mlx5", lab.RXE1}
	MLX5VF     = Profile{"mlx5-vf", lab.RXE1}
	IRDMA      = Profile{"irdma", lab.RXE1}
	IRDMAIWARP = Profile{"irdma-iwarp", lab.SIW}
	BnxtRE     = Profile{"bnxt_re", lab.RXE1}
	CXGB4      = Profile{"cxgb4", lab.SIW}
	HFI1       = Profile{"hfi1", lab.RXE1}
	MANA       = Profile{"mana", lab.RXE1}

	// All has every adapter's profile.
	All = []Profile{MLX5, MLX5VF, IRDMA, IRDMAIWARP, BnxtRE, CXGB4, HFI1, MANA}

	// Plain leaves every device as it is, for a test that only counts or delays calls.
	Plain = Profile{"plain", lab.RXE1}
)

// Use puts every device of this process under a profile until the test ends. The
// test fails if it breaks a rule and does not call [Broken].
//
// The back end asks a device what it is when it opens it, so Use first waits for
// the devices of earlier tests to close.
func Use(tb testing.TB, p Profile) {
	tb.Helper()
	openDevices := Function[func() int32](tb, "control_open_devices")
	require.Eventually(tb, func() bool { return openDevices() == 0 }, lab.Patience, 10*time.Millisecond,
		"an earlier test has left a device open")
	use := Function[func(string) int32](tb, "control_use")
	require.Zero(tb, use(p.Name), "no profile is named %s", p.Name)
	Check(tb)
}

// Check makes the test fail as it ends if a rule has been broken. [Use] does that too,
// so this is for a subtest, to show which one broke the rule.
func Check(tb testing.TB) {
	tb.Helper()
	tb.Cleanup(func() {
		for _, rule := range Broken(tb) {
			source := Function[func(string) string](tb, "control_source")
			tb.Errorf("broke the rule %s, from %s", rule, source(rule))
		}
	})
}

// Each runs test as a subtest under each of the profiles.
func Each(t *testing.T, profiles []Profile, test func(*testing.T, Profile)) {
	t.Helper()
	for _, p := range profiles {
		t.Run(p.Name, func(t *testing.T) {
			Use(t, p)
			test(t, p)
		})
	}
}

// Environment returns the words that put a shell command under the profile, with
// some more rules turned on. The program must be built with the tag lab.
func (p Profile) Environment(tb testing.TB, rules ...string) string {
	tb.Helper()
	return fmt.Sprintf("%s=%s LAB_ADAPTER=%s LAB_ADAPTER_RULES=%s",
		ffi.LayerVariable, lab.Quote(library(tb)), p.Name, lab.Quote(strings.Join(rules, " ")))
}

// Broken returns the sorted names of the rules that have been broken since [Use] or
// the last call.
func Broken(tb testing.TB) []string {
	tb.Helper()
	take := Function[func() string](tb, "control_take_broken")
	var rules []string
	for rule := take(); rule != ""; rule = take() {
		rules = append(rules, rule)
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}

// Enable turns on a rule that the profile lacks, until the test ends.
func Enable(tb testing.TB, rule string) {
	tb.Helper()
	switchRule(tb, rule, true)
}

// Disable turns off one of the profile's rules until the test ends.
func Disable(tb testing.TB, rule string) {
	tb.Helper()
	switchRule(tb, rule, false)
}

func switchRule(tb testing.TB, rule string, on bool) {
	tb.Helper()
	set := Function[func(string, bool) int32](tb, "control_switch")
	was := set(rule, on)
	require.GreaterOrEqual(tb, was, int32(0), "no rule is named %s", rule)
	tb.Cleanup(func() { set(rule, was == 1) })
}
