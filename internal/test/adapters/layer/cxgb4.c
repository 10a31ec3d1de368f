// The rules of cxgb4: Chelsio's T5 and T6.
#include "layer.h"

// A chain of exactly one Write and one Send of 16 bytes becomes a single request, which
// takes the Write's bytes by their key.
static int join_write_and_send(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *write,
			       struct ibv_send_wr **bad)
{
	struct ibv_send_wr *send = write->next;
	bool joined = send && !send->next && write->opcode == IBV_WR_RDMA_WRITE && write->sg_list->length > 0 &&
		      write->num_sge <= 4 && send->opcode == IBV_WR_SEND && send->num_sge == 1 &&
		      send->sg_list->length == 16;
	if (joined)
		ignore_inline_flag(rule, write);
	return NEXT(ibv_post_send, qp, write, bad);
}

RULE(write_before_short_send_needs_key, .source = "c4iw_post_send and build_rdma_write_cmpl", .adapters = CXGB4,
     .ibv_post_send = join_write_and_send)
