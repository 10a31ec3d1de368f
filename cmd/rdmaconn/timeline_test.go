package main

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
)

func TestTimeline(t *testing.T) {
	args := []string{"bench", "--timeline", "300ms", "--time", "20ms"}
	require.Regexp(t, `^path 0 is active: iwarp/software .*\n\n +time +GB/s +path 0\n( +[\d.]+ s +[\d.]+ +active[ \d.]*\n)+$`,
		start(t, nil, args...).exits(exitOK).stdout.String())

	var report timelineReport
	require.NoError(t, json.Unmarshal([]byte(start(t, nil, append(args, "--json")...).exits(exitOK).stdout.String()), &report))
	require.Len(t, report.Paths, 1)
	var sum float64
	for _, m := range report.Intervals {
		require.Equal(t, []pathInterval{{State: conn.PathActive, BytesPerSecond: m.BytesPerSecond}}, m.Paths)
		sum += m.BytesPerSecond
	}
	require.Positive(t, sum)

	for _, wrong := range [][]string{{"--timeline", "1h"}, {"--timeline", "1s", "--mode", "read"}} {
		require.Contains(t, start(t, nil, append([]string{"bench"}, wrong...)...).exits(exitUsage).stderr.String(), "--timeline is at most")
	}
}

func TestFalseAlarmsAreShown(t *testing.T) {
	start := time.Now()
	before := counters{at: start, paths: []conn.PathInfo{{FalseAlarms: 1}, {FalseAlarms: 1}}}
	after := counters{at: start.Add(time.Second), paths: []conn.PathInfo{
		{State: conn.PathActive, FalseAlarms: 1}, {State: conn.PathRecovering, FalseAlarms: 3},
	}}
	require.Regexp(t, `active +recovering +false alarms on path 1: 2$`, after.since(before, start).String())
	require.Equal(t, "path 1 is recovering, false alarms 3", describePath(1, after.paths[1]))
}
