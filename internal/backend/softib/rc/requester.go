package rc

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The requester is the half of a queue pair that serves the send queue.
type requester struct {
	sends  ring.Queue[sendRequest]
	cursor int // the index in sends of the request that holds packet next

	// These are sequence numbers, and acked <= next <= sentEnd <= postedEnd.
	acked     uint64 // everything before it has been acknowledged
	next      uint64 // the next packet to send, which a retransmission moves back
	sentEnd   uint64 // everything before it has been sent at least once
	postedEnd uint64 // everything before it has been posted

	// readEnds holds the sequence number at which each Read request in flight ends.
	readEnds ring.Queue[uint64]

	state      requesterState
	backoff    uint8 // how many times the retransmission timeout is doubled
	rnrRetries int   // RNR NAKs since the last progress

	lastAnswer   time.Duration // when the peer last showed that it receives our packets
	lastAck      time.Duration // when acked last grew
	waitingSince time.Duration // when ProgressTimeout began to run
	// excusedAnswer is the path's last answer, moved later by the time that the owner did not run.
	excusedAnswer time.Duration
	retransmitAt  time.Duration

	sentIn   epochMark
	sampler  rttSampler
	recovery lossRecovery
	share    windowShare
	batching batchState
	mtuProbe mtuProbe

	// largestPayload is the longest payload known to have crossed the path either way.
	largestPayload int
}

// A requesterState says whether a requester may send freely.
type requesterState uint8

const (
	stateSending  requesterState = iota // it sends what the windows allow
	stateTimedOut                       // it has retransmitted one packet, and waits for the answer
	stateRNRWait                        // it waits out the delay of an RNR NAK
	stateRNRRetry                       // it has sent one packet to learn if a receive is posted now
)

// A sendRequest is a work request on the send queue.
type sendRequest struct {
	id         uint64
	first, end uint64 // its sequence numbers, excluding end
	addr       uint64
	key, imm   uint32
	length     int
	pieceSize  int // the payload of each packet if it is a divided Write, or else 0
	op         verbs.Op
	signaled   bool
	data       []byte          // the first segment
	moreData   [][]byte        // the other segments
	inlineCopy *bufpool.Buffer // holds data if the request is inline
}

// release drops the request's memory. It keeps the array of moreData for the next
// request that uses the slot.
func (s *sendRequest) release() {
	if s.inlineCopy != nil {
		s.inlineCopy.Release()
		s.inlineCopy = nil
	}
	s.data = nil
	clear(s.moreData)
	s.moreData = s.moreData[:0]
}

// maxPayload returns the longest payload among the packets of s.
func (s *sendRequest) maxPayload(mtu int) int { return cmp.Or(s.pieceSize, min(s.length, mtu)) }

// bytesAt returns the bytes from offset off of the message to the end of their segment.
func (s *sendRequest) bytesAt(off int) []byte {
	b := s.data
	for i := 0; off >= len(b) && i < len(s.moreData); i++ {
		off -= len(b)
		b = s.moreData[i]
	}
	return b[off:]
}

// Busy reports whether there is work that the peer has not acknowledged.
func (q *QP) Busy() bool { return q.acked < q.postedEnd }

// Blocked reports whether there is work that cannot be sent until an ACK makes room.
func (q *QP) Blocked() bool { return q.next < q.postedEnd && !q.batching.holding }

// LastAnswer returns when the peer last answered this queue pair.
func (q *QP) LastAnswer() time.Duration { return q.lastAnswer }

// SendQueueLen returns the number of unfinished requests on the send queue.
func (q *QP) SendQueueLen() int { return q.sends.Len() }

// PostSend queues requests and sends what the windows allow. A request that
// cannot be carried out fails the queue pair.
func (q *QP) PostSend(now time.Duration, wrs []verbs.SendWR) error {
	if q.err == nil && !q.Started() {
		q.Fail(errors.New("work posted before the connection opened"))
	}
	for i := 0; i < len(wrs) && q.err == nil; i++ {
		var prefix []verbs.Segment
		if q.params.BatchBytes > 0 && i+1 < len(wrs) && canMerge(&wrs[i], &wrs[i+1]) {
			prefix = wrs[i].Segments
			i++
		}
		if err := q.post(now, prefix, &wrs[i]); err != nil {
			q.Fail(err)
		}
	}
	q.batching.corked = now < q.batching.sustainedUntil
	q.Flush(now)
	return q.err
}

// post queues wr. If wr is an inline Write, prefix may hold the bytes of another
// that ends where wr begins, and the two become one request.
func (q *QP) post(now time.Duration, prefix []verbs.Segment, wr *verbs.SendWR) error {
	segments := wr.Segments
	if wr.Op == verbs.OpFlush {
		segments = nil
	}
	prefixLen := verbs.Len(prefix)
	length := prefixLen + verbs.Len(segments)
	inline := wr.Flags&verbs.Inline != 0 && wr.Op != verbs.OpRead
	switch {
	case wr.Op < verbs.OpSend || wr.Op > verbs.OpFlush:
		return fmt.Errorf("operation %d is not for the send queue", wr.Op)
	case wr.Op == verbs.OpRead && q.params.InitiatorDepth == 0:
		return errors.New("RDMA Read on a connection whose read depth is 0")
	case length > MaxMessage:
		return verbs.CheckSize("message", length, MaxMessage)
	case inline && length > MaxInline:
		return verbs.CheckSize("inline message", length, MaxInline)
	}

	if !q.Busy() {
		q.waitingSince = now
		q.retransmitAt = Never
	}
	s := q.sends.Extend()
	*s = sendRequest{
		id:       wr.ID,
		first:    q.postedEnd,
		end:      q.postedEnd + q.packetCount(length),
		addr:     wr.RemoteAddr - uint64(prefixLen),
		key:      wr.RemoteKey,
		imm:      wr.Imm,
		length:   length,
		op:       wr.Op,
		signaled: wr.Flags&verbs.Signaled != 0,
		moreData: s.moreData,
	}
	if wr.Flags&verbs.Divisible != 0 {
		q.divide(s)
	}
	q.postedEnd = s.end
	switch {
	case length == 0:
	case inline:
		s.inlineCopy = bufpool.Get(length)
		s.data = s.inlineCopy.Bytes[:0]
		for i := range prefix {
			s.data = append(s.data, prefix[i].Buf...)
		}
		for i := range segments {
			s.data = append(s.data, segments[i].Buf...)
		}
	default:
		s.data = segments[0].Buf
		for _, segment := range segments[1:] {
			s.moreData = append(s.moreData, segment.Buf)
		}
	}
	return nil
}
