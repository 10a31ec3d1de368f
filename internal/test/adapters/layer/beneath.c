// Under a profile the back end does not know that it has rxe or siw, and turns off its
// workarounds for them. These rules hide those faults, below every adapter's rule.
#include "layer.h"

// rxe takes a retry count of 7 to mean for ever.
static int limit_retries(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_qp_attr limited = *attr;
	limited.retry_cnt = MIN(attr->retry_cnt, 6);
	return NEXT(ibv_modify_qp, qp, &limited, mask);
}

RULE(hide_rxe_endless_retries, .source = "rxe_completer", .adapters = OVER_RXE, .level = LEVEL_BENEATH,
     .ibv_modify_qp = limit_retries)

// siw refuses a receive with no segment, and gives such a Read the segment of an
// older request.
static const struct ibv_sge empty_segment = {.lkey = 1};

static int pad_sends(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (wr->num_sge == 0) {
			wr->sg_list[0] = empty_segment;
			wr->num_sge = 1;
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

static int pad_receives(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = chain; wr; wr = wr->next) {
		if (wr->num_sge == 0) {
			wr->sg_list[0] = empty_segment;
			wr->num_sge = 1;
		}
	}
	return NEXT(ibv_post_recv, qp, chain, bad);
}

RULE(hide_siw_needs_segment, .source = "siw's push_recv_wqe and siw_sqe_start", .adapters = OVER_SIW,
     .level = LEVEL_BENEATH, .ibv_post_send = pad_sends, .ibv_post_recv = pad_receives)

// rxe and siw round sizes up, which would hide a request that is too large for an
// adapter. They also take less inline data than some adapters, so less is granted.
static struct ibv_qp *grant_what_is_asked(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	attr->cap.max_inline_data = MIN(attr->cap.max_inline_data, profile->adapter & OVER_SIW ? 80 : 512);
	struct ibv_qp_cap granted = attr->cap;
	struct ibv_qp *qp = NEXT(ibv_create_qp, pd, attr);
	attr->cap = granted;
	return qp;
}

RULE(hide_generous_sizes, .source = "rxe_qp_init_req and siw_create_qp", .adapters = EVERY_ADAPTER,
     .level = LEVEL_BENEATH, .ibv_create_qp = grant_what_is_asked)
