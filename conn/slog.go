package conn

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// SlogTrace returns a Trace that logs to l. It logs stages, and providers that have
// no device, at the level Debug. It logs connections, retries and failed attempts
// at Info, and events that degrade a listener or a connection at Warn. A fallback to
// software is one of those. A connection has the attribute "plain" or "upgraded" if it is so.
func SlogTrace(l *slog.Logger) *Trace {
	log := func(level slog.Level, msg string, err error, attrs ...slog.Attr) {
		if err != nil {
			attrs = append(attrs, slog.String("error", err.Error()))
		}
		l.LogAttrs(context.Background(), level, msg, attrs...)
	}
	return &Trace{
		StageStart: func(s Step) { log(slog.LevelDebug, "rdma stage started", nil, s.attrs()...) },
		StageDone: func(s Step, took time.Duration, err error) {
			log(slog.LevelDebug, "rdma stage done", err, append(s.attrs(), slog.Duration("took", took))...)
		},
		Retry: func(a Attempt, delay time.Duration) {
			log(slog.LevelInfo, "rdma retry", a.Err, append(a.attrs(), slog.Duration("delay", delay))...)
		},
		AttemptFailed: func(a Attempt) {
			level := slog.LevelInfo
			if errors.Is(a.Err, ErrNoDevice) {
				level = slog.LevelDebug
			}
			log(level, "rdma attempt failed", a.Err, a.attrs()...)
		},
		Connected: func(info Info) {
			log(warnIf(info.FellBack || len(info.Unapplied) > 0), "rdma connected", nil, info.attrs()...)
		},
		Bound: func(a Attempt) {
			if a.Err == nil {
				log(slog.LevelInfo, "rdma listening", nil, a.attrs()...)
			} else {
				log(warnIf(!errors.Is(a.Err, listen.ErrClosed)), "rdma not listening", a.Err, a.attrs()...)
			}
		},
		PathChanged: func(e PathEvent) {
			p := e.Paths[e.Index]
			log(warnIf(p.State == PathSuspect || p.State == PathDown), "rdma path changed", p.Err,
				slog.String("path", p.Path.String()), slog.String("was", string(e.Was)),
				slog.String("state", string(p.State)), slog.Bool("redundant", e.Redundant),
				slog.Int("false_alarms", p.FalseAlarms))
		},
	}
}

func (info Info) attrs() []slog.Attr {
	attrs := []slog.Attr{slog.String("path", info.Path.String()), slog.Duration("detection", info.DetectionTime)}
	if info.isPlain() {
		attrs = append(attrs, slog.Bool("plain", true))
	}
	if info.Upgraded {
		attrs = append(attrs, slog.Bool("upgraded", true))
	}
	if len(info.Unapplied) > 0 {
		attrs = append(attrs, slog.Any("unapplied", info.Unapplied))
	}
	var reasons []string
	for _, a := range info.fallback() {
		reasons = append(reasons, a.String())
	}
	if info.FellBack || len(reasons) > 0 {
		attrs = append(attrs, slog.Any("fallback", reasons))
	}
	return attrs
}

func warnIf(degraded bool) slog.Level {
	if degraded {
		return slog.LevelWarn
	}
	return slog.LevelInfo
}

func (a Attempt) attrs() []slog.Attr {
	return []slog.Attr{slog.String("provider", verbs.Name(a.Provider)), slog.String("addr", a.Addr.String())}
}

func (s Step) attrs() []slog.Attr {
	attrs := []slog.Attr{slog.String("stage", string(s.Stage))}
	if s.Provider != nil {
		attrs = append(attrs, Attempt{Provider: s.Provider, Addr: s.Remote}.attrs()...)
	}
	return attrs
}
