package softib

import "time"

// A keepaliveGroup detects a dead peer for connections that are likely to fail together:
// those with the same path and the same timers.
//
// In each interval it probes one idle connection, in rotation, and the ACK counts for
// all of them. If the path gives no answer soon it probes them all, with their timeouts
// counted from the first probe. A connection that has died alone is found when its turn
// comes.
type keepaliveGroup struct {
	port  *port
	key   keepaliveKey
	alarm alarm
	qps   []*qp
	next  int // the index in qps at which the rotation continues

	probed   *qp // the connection whose ACK is awaited, or nil
	probedAt time.Duration
	// silentSince is probedAt, moved later by the time that this process did not run.
	silentSince time.Duration
}

type keepaliveKey struct {
	path                      *sharedPath
	interval, progressTimeout time.Duration
}

// startKeepaliveLocked adds q to its group, unless its keepalive is turned off.
func (p *port) startKeepaliveLocked(q *qp) {
	if q.timers.keepalive <= 0 {
		return
	}
	key := keepaliveKey{q.path, q.timers.keepalive, q.timers.rc.ProgressTimeout}
	g := p.keepalives[key]
	if g == nil {
		g = &keepaliveGroup{port: p, key: key}
		g.alarm.Owner = g
		p.keepalives[key] = g
		p.clock.schedule(&g.alarm, q.rc.LastAnswer()+key.interval)
	}
	q.keepalive = g
	q.keepaliveIndex = len(g.qps)
	g.qps = append(g.qps, q)
}

// stopKeepaliveLocked removes q from its group, if it is in one.
func (p *port) stopKeepaliveLocked(q *qp) {
	g := q.keepalive
	if g == nil {
		return
	}
	q.keepalive = nil

	// The last member takes the place of q.
	last := len(g.qps) - 1
	moved := g.qps[last]
	moved.keepaliveIndex = q.keepaliveIndex
	g.qps[q.keepaliveIndex] = moved
	g.qps[last] = nil
	g.qps = g.qps[:last]

	if len(g.qps) == 0 {
		p.clock.cancel(&g.alarm)
		delete(p.keepalives, g.key)
	}
}

// onAlarmLocked checks on the last probe if there is one, and otherwise probes the next
// connection that has been idle for an interval.
func (g *keepaliveGroup) onAlarmLocked() {
	p := g.port
	interval := g.key.interval
	if g.probed != nil {
		g.checkProbeLocked()
		p.clock.schedule(&g.alarm, g.probedAt+interval)
		return
	}
	oldestAnswer := p.now
	start := g.next
	for i := range g.qps {
		index := (start + i) % len(g.qps)
		q := g.qps[index]
		if q.rc.Busy() {
			continue // Its own work serves as a probe.
		}
		oldestAnswer = min(oldestAnswer, q.rc.LastAnswer())
		if p.now-q.rc.LastAnswer() < interval {
			continue
		}
		q.rc.Shrink() // An idle connection gives back the memory of its queues.
		if g.probed == nil {
			g.probed = q
			g.next = index + 1
			g.probeLocked(q, p.now)
		}
	}
	if g.probed == nil {
		p.clock.schedule(&g.alarm, oldestAnswer+interval)
		return
	}
	g.probedAt = p.now
	g.silentSince = p.now
	p.clock.schedule(&g.alarm, p.now+min(interval, g.key.progressTimeout)/2)
}

// checkProbeLocked does nothing more if the path has answered since the probe. Otherwise
// it makes every connection prove that it is alive.
func (g *keepaliveGroup) checkProbeLocked() {
	answered := g.key.path.LastAnswer() >= g.probedAt
	g.probed = nil
	if answered {
		return
	}
	for _, q := range g.qps {
		if q.rc.Busy() {
			q.rc.BackdateTimeout(g.silentSince)
		} else {
			g.probeLocked(q, g.silentSince)
		}
	}
}

// probeLocked sends a keepalive on q, whose timeout counts from since.
func (g *keepaliveGroup) probeLocked(q *qp, since time.Duration) {
	g.port.counters.Keepalives++
	q.rc.Probe(g.port.now, since)
}
