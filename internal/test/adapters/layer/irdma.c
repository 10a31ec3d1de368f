// The rules of irdma: Intel's E810. The profile has the faults of every release of
// rdma-core that the back end claims to work with.
#include "layer.h"

static int drop_later_segments(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain,
			       struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (is_inline(wr) && wr->num_sge > 1) {
			broken(rule);
			wr->num_sge = 1;
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

RULE(inline_takes_first_segment, .source = "irdma_upost_send before rdma-core 44", .adapters = IRDMA,
     .ibv_post_send = drop_later_segments)

static int use_first_segment(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		// Immediate data takes the first segment's place.
		bool has_immediate = wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
		if (wr->num_sge == 0 && wr->sg_list->length > 0 && !has_immediate) {
			broken(rule);
			wr->num_sge = 1;
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

RULE(empty_request_reads_segment,
     .source = "irdma_uk_rdma_write and irdma_uk_rdma_read, and irdma_uk_send before rdma-core 43", .adapters = IRDMA,
     .ibv_post_send = use_first_segment)

// The library reads the caller's first segment, or in older releases its own copy of
// the last one that it was given.
static int use_stale_segment(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
	struct ibv_sge *last = &queue_pair_of(qp)->last_receive;
	for (struct ibv_recv_wr *wr = chain; wr; wr = wr->next) {
		if (wr->num_sge > 0) {
			*last = *wr->sg_list;
			continue;
		}
		if (wr->sg_list->length == 0)
			*wr->sg_list = *last;
		if (wr->sg_list->length > 0) {
			broken(rule);
			wr->num_sge = 1;
		}
	}
	return NEXT(ibv_post_recv, qp, chain, bad);
}

RULE(empty_receive_reads_segment, .source = "irdma_uk_post_receive, and irdma_upost_recv before rdma-core 49",
     .adapters = IRDMA, .ibv_post_recv = use_stale_segment)

static int store_psns(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_SQ_PSN)
		queue_pair_of(qp)->first_send_psn = attr->sq_psn;
	if (mask & IBV_QP_RQ_PSN)
		queue_pair_of(qp)->first_receive_psn = attr->rq_psn;
	return NEXT(ibv_modify_qp, qp, attr, mask);
}

static int report_stored_psns(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
			      struct ibv_qp_init_attr *init)
{
	int error = NEXT(ibv_query_qp, qp, attr, mask, init);
	attr->sq_psn = queue_pair_of(qp)->first_send_psn;
	attr->rq_psn = queue_pair_of(qp)->first_receive_psn;
	return error;
}

RULE(sequence_numbers_stand_still, .source = "irdma_query_qp", .adapters = IRDMA_ROCE, .ibv_modify_qp = store_psns,
     .ibv_query_qp = report_stored_psns)
