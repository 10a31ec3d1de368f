// The rules of bnxt_re: Broadcom's NetXtreme-E. The profile has the faults of every
// release of rdma-core that the back end claims to work with, though none has them all.
#include "layer.h"

enum { SLOT = 16, MAX_INLINE = 96 };

// post_changed posts wr alone, with other bytes as its inline data.
static int post_changed(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad,
			const char *bytes)
{
	wr->sg_list[0] = (struct ibv_sge){.addr = (uintptr_t)bytes, .length = length_of(wr->sg_list, wr->num_sge)};
	wr->num_sge = 1;
	return NEXT(ibv_post_send, qp, wr, bad);
}

static bool has_inline_data(const struct ibv_send_wr *wr)
{
	uint64_t length = length_of(wr->sg_list, wr->num_sge);
	return is_inline(wr) && length > 0 && length <= MAX_INLINE;
}

static int carry_length(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	uint32_t length = 0;
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (wr->num_sge > 0) {
			length = length_of(wr->sg_list, wr->num_sge);
		} else if (length > 0) {
			broken(rule);
			wr->sg_list[0] = (struct ibv_sge){.length = length, .lkey = NO_SUCH_KEY};
			wr->num_sge = 1;
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

// This rule needs the whole chain, so it comes before those that split it.
RULE(empty_request_keeps_length, .source = "bnxt_re_post_send in rdma-core 47 to 49", .adapters = BNXT_RE,
     .ibv_post_send = carry_length)

static int misalign_segments(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (!has_inline_data(wr) || wr->num_sge == 1 || wr->num_sge > profile->max_send_sge)
		return NEXT(ibv_post_send, qp, wr, bad);
	char slots[2 * MAX_INLINE] = {};
	for (int i = 0; i < wr->num_sge; i++) {
		memcpy(slots + i * SLOT, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
		if (i < wr->num_sge - 1 && wr->sg_list[i].length != SLOT)
			broken(rule);
	}
	return post_changed(rule, qp, wr, bad, slots);
}

// The copy to the push buffer puts its words at the wrong offsets. What the adapter
// then sends is not known, so this sends the bytes inverted.
static int corrupt_push(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (!has_inline_data(wr))
		return NEXT(ibv_post_send, qp, wr, bad);
	broken(rule);
	char bytes[MAX_INLINE], *out = bytes;
	for (int i = 0; i < wr->num_sge; i++)
		for (uint32_t j = 0; j < wr->sg_list[i].length; j++)
			*out++ = ~((char *)wr->sg_list[i].addr)[j];
	return post_changed(rule, qp, wr, bad, bytes);
}

// ONE_AT_A_TIME defines a hook that gives each request of a chain to post, alone.
#define ONE_AT_A_TIME(hook, post)                                                                            \
	static int hook(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) \
	{                                                                                                    \
		int error = 0;                                                                                   \
		for (struct ibv_send_wr *next; wr && !error; wr = next) {                                        \
			next = wr->next;                                                                             \
			wr->next = NULL;                                                                             \
			error = post(rule, qp, wr, bad);                                                             \
		}                                                                                                \
		return error;                                                                                    \
	}

ONE_AT_A_TIME(misalign_each, misalign_segments)
ONE_AT_A_TIME(corrupt_each, corrupt_push)

RULE(inline_segments_start_slots, .source = "bnxt_re_build_sge in rdma-core 37 to 46", .adapters = BNXT_RE,
     .ibv_post_send = misalign_each)

RULE(push_corrupts_inline_data, .source = "bnxt_re_copy_data_to_pb in rdma-core 47 to 56", .adapters = BNXT_RE,
     .ibv_post_send = corrupt_each)

static struct ibv_qp *refuse_silently(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_cap *cap = &attr->cap;
	if (cap->max_inline_data > MAX_INLINE || MAX(cap->max_send_sge, cap->max_recv_sge) > profile->max_send_sge)
		return NULL;
	return NEXT(ibv_create_qp, pd, attr);
}

RULE(create_fails_without_errno, .source = "bnxt_re_create_qp in rdma-core 44", .adapters = BNXT_RE,
     .ibv_create_qp = refuse_silently)

static int defer_arm(struct rule *rule, struct ibv_cq *cq, int solicited)
{
	struct completion_queue *c = completion_queue_of(cq);
	bool first = !c->armed_before;
	c->armed_before = c->arm_deferred = true;
	return first ? NEXT(ibv_req_notify_cq, cq, solicited) : 0;
}

static int arm_after_poll(struct rule *rule, struct ibv_cq *cq, int room, struct ibv_wc *wcs)
{
	struct completion_queue *c = completion_queue_of(cq);
	// The adapter raises an event for a completion that comes between its poll and its
	// doorbell. rxe would not, so here the queue is armed first.
	if (c->arm_deferred)
		NEXT(ibv_req_notify_cq, cq, 0);
	c->arm_deferred = false;
	return NEXT(ibv_poll_cq, cq, room, wcs);
}

RULE(arming_waits_for_a_poll, .source = "bnxt_re_arm_cq in rdma-core 44", .adapters = BNXT_RE,
     .ibv_req_notify_cq = defer_arm, .ibv_poll_cq = arm_after_poll)
