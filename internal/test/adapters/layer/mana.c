// The rules of mana: Microsoft Azure's adapter. The profile has the faults of every
// release of rdma-core that the back end claims to work with.
#include "layer.h"

// It grants whatever inline size it is asked for, all the same.
RULE(inline_flag_is_ignored, .source = "mana_ib_post_send_request", .adapters = MANA,
     .ibv_post_send = ignore_inline_flags)

static void repeat_first(struct rule *rule, struct ibv_sge *segments, int n)
{
	for (int i = 1; i < MIN(n, MAX_SEGMENTS); i++) {
		broken(rule);
		segments[i] = segments[0];
	}
}

static int repeat_in_sends(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next)
		repeat_first(rule, wr->sg_list, wr->num_sge);
	return NEXT(ibv_post_send, qp, chain, bad);
}

static int repeat_in_receives(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *chain,
			      struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = chain; wr; wr = wr->next)
		repeat_first(rule, wr->sg_list, wr->num_sge);
	return NEXT(ibv_post_recv, qp, chain, bad);
}

RULE(first_segment_is_repeated, .source = "gdma_write_sge before rdma-core 61", .adapters = MANA,
     .ibv_post_send = repeat_in_sends, .ibv_post_recv = repeat_in_receives)

// What the adapter does with such a request is not known, so the rule refuses it.
static int need_sink(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (wr->opcode == IBV_WR_RDMA_READ && wr->num_sge == 0) {
			broken(rule);
			return refuse_send(rule, qp, chain, wr, bad, EINVAL);
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

static int need_buffer(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = chain; wr; wr = wr->next) {
		if (wr->num_sge == 0) {
			broken(rule);
			return EINVAL;
		}
	}
	return NEXT(ibv_post_recv, qp, chain, bad);
}

RULE(receive_needs_segment, .source = "gdma_post_rq_wqe before rdma-core 57", .adapters = MANA,
     .ibv_post_send = need_sink, .ibv_post_recv = need_buffer)

// The sinks of Reads go in a queue of one page, at 32 bytes for one segment.
static int limit_reads(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	struct queue_pair *q = queue_pair_of(qp);
	uint64_t reads = q->posted.reads - q->retired.reads;
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		reads += wr->opcode == IBV_WR_RDMA_READ;
		if (reads > 4096 / 32) {
			broken(rule);
			return refuse_send(rule, qp, chain, wr, bad, EINVAL);
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

RULE(one_page_of_reads, .source = "mana's get_queue_size and gdma_get_current_wqe", .adapters = MANA,
     .ibv_post_send = limit_reads)

static struct ibv_qp *refuse_datagrams(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	return attr->qp_type == IBV_QPT_RC ? NEXT(ibv_create_qp, pd, attr) : refuse(EOPNOTSUPP);
}

RULE(no_datagrams, .source = "mana_create_qp", .adapters = MANA, .ibv_create_qp = refuse_datagrams)

static int refuse_query(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
			struct ibv_qp_init_attr *init)
{
	return EOPNOTSUPP;
}

RULE(no_query_of_queue_pairs, .source = "mana_ctx_ops", .adapters = MANA, .ibv_query_qp = refuse_query)
