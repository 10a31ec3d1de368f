// If siw is sending when an empty Read arrives, it answers with stale data, which ends the
// connection. An adapter's endpoints flush and probe with such Reads. So where both ends
// of a connection are in this process, each empty Read fetches one byte of the layer's.
#include "layer.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// An end is a queue pair. Its ports are zero until its handshake starts.
static struct end {
	struct ibv_qp *qp;
	uint16_t port, peer_port;
	struct ibv_mr *byte; // registered when it is first needed
	struct end *next;
} *ends;

static char byte;

static struct ibv_qp *add_end(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp *qp = NEXT(ibv_create_qp, pd, attr);
	if (!qp)
		return NULL;
	struct end *end = malloc(sizeof(*end));
	pthread_mutex_lock(&lock);
	*end = (struct end){.qp = qp, .next = ends};
	ends = end;
	pthread_mutex_unlock(&lock);
	return qp;
}

static int remove_end(struct rule *rule, struct ibv_qp *qp)
{
	struct end *end = NULL;
	pthread_mutex_lock(&lock);
	for (struct end **link = &ends; *link; link = &(*link)->next) {
		if ((*link)->qp == qp) {
			end = *link;
			*link = end->next;
			break;
		}
	}
	pthread_mutex_unlock(&lock);
	int error = NEXT(ibv_destroy_qp, qp);
	if (end && end->byte)
		ibv_dereg_mr(end->byte);
	free(end);
	return error;
}

static void note_ports(struct rdma_cm_id *id, uint32_t qp_num)
{
	pthread_mutex_lock(&lock);
	for (struct end *end = ends; end; end = end->next) {
		if (end->qp->qp_num == qp_num) {
			end->port = rdma_get_src_port(id);
			end->peer_port = rdma_get_dst_port(id);
		}
	}
	pthread_mutex_unlock(&lock);
}

static int connect_end(struct rule *rule, struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	note_ports(id, param->qp_num);
	return NEXT(rdma_connect, id, param);
}

static int accept_end(struct rule *rule, struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	note_ports(id, param->qp_num);
	return NEXT(rdma_accept, id, param);
}

static bool has_byte(struct end *end)
{
	const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
	if (end && !end->byte)
		end->byte = ibv_reg_mr(end->qp->pd, &byte, 1, access);
	return end && end->byte;
}

static void lengthen(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	pthread_mutex_lock(&lock);
	struct end *end = ends, *peer = ends;
	while (end && end->qp != qp)
		end = end->next;
	while (end && peer && !(peer->port == end->peer_port && peer->peer_port == end->port))
		peer = peer->next;
	if (has_byte(end) && has_byte(peer)) {
		wr->sg_list[0] = (struct ibv_sge){.addr = (uintptr_t)&byte, .length = 1, .lkey = end->byte->lkey};
		wr->num_sge = 1;
		wr->wr.rdma.remote_addr = (uintptr_t)&byte;
		wr->wr.rdma.rkey = peer->byte->rkey;
	}
	pthread_mutex_unlock(&lock);
}

static int lengthen_reads(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next)
		if (wr->opcode == IBV_WR_RDMA_READ && length_of(wr->sg_list, wr->num_sge) == 0)
			lengthen(qp, wr);
	return NEXT(ibv_post_send, qp, chain, bad);
}

RULE(hide_siw_stale_empty_reads, .source = "siw_activate_tx and siw_qp_sq_proc_tx", .adapters = OVER_SIW,
     .level = LEVEL_BENEATH, .ibv_create_qp = add_end, .ibv_destroy_qp = remove_end, .rdma_connect = connect_end,
     .rdma_accept = accept_end, .ibv_post_send = lengthen_reads)
