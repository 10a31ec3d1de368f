// Package agenda is a heap of deadlines, for an engine that has only one timer.
package agenda

import (
	"container/heap"
	"time"
)

// An Entry is a deadline and its owner. It is in one Agenda at most.
type Entry[T any] struct {
	Owner T
	at    time.Duration
	place int // its index in the heap plus 1, or 0
}

// An Agenda holds entries. The zero value is empty.
type Agenda[T any] struct{ entries entries[T] }

// Len returns the number of entries.
func (a *Agenda[T]) Len() int { return len(a.entries) }

// Next returns the earliest deadline. There must be one.
func (a *Agenda[T]) Next() time.Duration { return a.entries[0].at }

// Set makes e due at the given time.
func (a *Agenda[T]) Set(e *Entry[T], at time.Duration) {
	a.Cancel(e)
	e.at = at
	heap.Push(&a.entries, e)
}

// SetIfEarlier makes e due no later than at.
func (a *Agenda[T]) SetIfEarlier(e *Entry[T], at time.Duration) {
	if e.place == 0 || at < e.at {
		a.Set(e, at)
	}
}

// Cancel removes e, if it is there.
func (a *Agenda[T]) Cancel(e *Entry[T]) {
	if e.place != 0 {
		heap.Remove(&a.entries, e.place-1)
	}
}

// Due removes the earliest entry and returns it, or nil if none is due by now.
func (a *Agenda[T]) Due(now time.Duration) *Entry[T] {
	if a.Len() == 0 || a.Next() > now {
		return nil
	}
	return heap.Pop(&a.entries).(*Entry[T])
}

type entries[T any] []*Entry[T]

func (h entries[T]) Len() int           { return len(h) }
func (h entries[T]) Less(i, j int) bool { return h[i].at < h[j].at }

func (h entries[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *entries[T]) Push(x any) {
	e := x.(*Entry[T])
	*h = append(*h, e)
	e.place = len(*h)
}

func (h *entries[T]) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	e.place = 0
	return e
}
