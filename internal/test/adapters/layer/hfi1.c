// The rules of hfi1, which is Omni-Path's driver, and of rdmavt beneath it.
#include "layer.h"

static struct ibv_qp *grant_no_inline(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	attr->cap.max_inline_data = 0;
	return NEXT(ibv_create_qp, pd, attr);
}

RULE(grants_no_inline_data, .source = "rvt_create_qp and rvt_post_one_wr", .adapters = HFI1,
     .ibv_create_qp = grant_no_inline, .ibv_post_send = ignore_inline_flags)

static int check_keys(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		int needed = wr->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
		for (struct ibv_sge *segment = wr->sg_list; segment < wr->sg_list + wr->num_sge; segment++) {
			int access = access_of(qp->pd, segment);
			if (segment->length > 0 && (access < 0 || (access & needed) != needed))
				return refuse_send(rule, qp, chain, wr, bad, EINVAL);
		}
	}
	return NEXT(ibv_post_send, qp, chain, bad);
}

// Other drivers take the request, and report a wrong key in its completion.
RULE(post_checks_local_keys, .source = "rvt_post_one_wr and rvt_lkey_ok", .adapters = HFI1, .ibv_post_send = check_keys)
