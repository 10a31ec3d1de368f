// The rules that several drivers share. The figures are the profile's.
#include "layer.h"

static struct ibv_qp *check_sizes(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_cap *cap = &attr->cap;
	if (cap->max_send_sge > profile->max_send_sge || cap->max_recv_sge > profile->max_recv_sge)
		return refuse(EINVAL);
	// mlx5 has a rule of its own for the send queue.
	if (cap->max_recv_wr > profile->max_wr || (cap->max_send_wr > profile->max_wr && !(profile->adapter & MLX5)))
		return refuse(profile->adapter == CXGB4 ? E2BIG : EINVAL);
	// An adapter that has no inline data does not look at the size.
	if (profile->max_inline > 0 && cap->max_inline_data > profile->max_inline)
		return refuse(EINVAL);
	return NEXT(ibv_create_qp, pd, attr);
}

static struct ibv_cq *check_entries(struct rule *rule, struct ibv_context *context, int entries, void *user,
				    struct ibv_comp_channel *channel, int vector)
{
	if (entries > profile->max_cqe)
		return refuse(EINVAL);
	return NEXT(ibv_create_cq, context, entries, user, channel, vector);
}

RULE(queue_sizes, .source = "irdma_ucreate_qp, bnxt_re_check_qp_limits, c4iw_create_qp and rvt_create_qp",
     .adapters = EVERY_ADAPTER, .level = LEVEL_HARDWARE, .ibv_create_qp = check_sizes,
     .ibv_create_cq = check_entries)

static int check_read_depths(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if ((mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > profile->max_initiator) ||
	    (mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > profile->max_responder)) {
		broken(rule);
		return EINVAL;
	}
	return NEXT(ibv_modify_qp, qp, attr, mask);
}

RULE(read_depth_limits, .source = "mlx5's validate_rd_atomic, irdma_modify_qp_roce and bnxt_re_modify_qp",
     .adapters = OVER_RXE, .ibv_modify_qp = check_read_depths)

static int check_request_sizes(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain,
			       struct ibv_send_wr **bad)
{
	struct ibv_qp_cap *granted = &queue_pair_of(qp)->granted;
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		int limit = granted->max_send_sge;
		if (wr->opcode == IBV_WR_RDMA_READ)
			limit = MIN(limit, profile->max_read_sge);
		bool too_long = is_inline(wr) && length_of(wr->sg_list, wr->num_sge) > granted->max_inline_data;
		if (wr->num_sge > limit || too_long) {
			broken(rule);
			return refuse_send(rule, qp, chain, wr, bad, EINVAL);
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

// rxe grants more segments and inline data than it is asked for.
RULE(request_sizes, .source = "mlx5's set_data_inl_seg, irdma_uk_send and cxgb4's build_rdma_read",
     .adapters = EVERY_ADAPTER, .level = LEVEL_HARDWARE, .ibv_post_send = check_request_sizes)

static int count_requests(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	struct queue_pair *q = queue_pair_of(qp);
	uint32_t depth = q->granted.max_send_wr;
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (!q->failed && q->posted.requests - q->retired.requests >= depth) {
			broken(rule);
			return refuse_send(rule, qp, chain, wr, bad, ENOMEM);
		}
		q->posted.requests++;
		q->posted.reads += wr->opcode == IBV_WR_RDMA_READ;
		if (wr->send_flags & IBV_SEND_SIGNALED) {
			q->signaled[q->signaled_in % (depth + 1)] = q->posted;
			q->signaled_in++;
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

static int retire_requests(struct rule *rule, struct ibv_cq *cq, int room, struct ibv_wc *wcs)
{
	struct queue_pair *q = completion_queue_of(cq)->owner;
	int n = NEXT(ibv_poll_cq, cq, room, wcs);
	for (int i = 0; q && i < n; i++) {
		if (wcs[i].status != IBV_WC_SUCCESS) {
			q->failed = true;
		} else if (!(wcs[i].opcode & IBV_WC_RECV) && q->signaled_out < q->signaled_in) {
			struct progress *covered = &q->signaled[q->signaled_out++ % (q->granted.max_send_wr + 1)];
			q->retired.requests = covered->requests;
			q->retired.reads = covered->reads;
		}
	}
	return n;
}

// An adapter's library frees a slot of the send queue only when it polls a completion
// that covers it. rxe and siw free it as soon as the work is done.
RULE(send_queue_full, .source = "mlx5_wq_overflow, bnxt_re_is_que_full and t4_sq_avail", .adapters = EVERY_ADAPTER,
     .level = LEVEL_HARDWARE, .ibv_post_send = count_requests, .ibv_poll_cq = retire_requests)

void ignore_inline_flag(struct rule *rule, struct ibv_send_wr *wr)
{
	if (is_inline(wr))
		broken(rule);
	wr->send_flags &= ~IBV_SEND_INLINE;
}

int ignore_inline_flags(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next)
		ignore_inline_flag(rule, wr);
	return NEXT(ibv_post_send, qp, chain, bad);
}

static bool in_error(struct ibv_qp *qp) { return queue_pair_of(qp)->failed || qp->state == IBV_QPS_ERR; }

static int refuse_late_send(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	if (in_error(qp))
		return refuse_send(rule, qp, chain, chain, bad, profile->adapter == CXGB4 ? -EINVAL : EINVAL);
	return NEXT(ibv_post_send, qp, chain, bad);
}

static int refuse_late_receive(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *chain,
			       struct ibv_recv_wr **bad)
{
	if (in_error(qp))
		return profile->adapter == CXGB4 ? -EINVAL : EINVAL;
	return NEXT(ibv_post_recv, qp, chain, bad);
}

// Other drivers take such a request, and flush it.
RULE(no_post_after_error, .source = "bnxt_re_post_send, mana_ib_post_send and c4iw_post_send",
     .adapters = BNXT_RE | MANA | CXGB4, .ibv_post_send = refuse_late_send, .ibv_post_recv = refuse_late_receive)

static int check_sinks(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (wr->opcode != IBV_WR_RDMA_READ || length_of(wr->sg_list, wr->num_sge) == 0)
			continue;
		// The device beneath refuses a sink that is not writable at all.
		int access = access_of(qp->pd, wr->sg_list);
		if (access >= 0 && access & IBV_ACCESS_LOCAL_WRITE && !(access & IBV_ACCESS_REMOTE_WRITE)) {
			broken(rule);
			wr->sg_list->lkey = NO_SUCH_KEY;
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

// iWARP places the answer to a Read as a Write.
RULE(read_sink_needs_remote_write, .source = "Linux's rdma_rw_init_one_mr, for every iWARP device",
     .adapters = OVER_SIW, .level = LEVEL_HARDWARE, .ibv_post_send = check_sinks)
