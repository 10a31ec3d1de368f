// The rules of mlx5: ConnectX-4 and later.
#include "layer.h"

#include <sys/mman.h>

enum {
	PAGE = 4096,
	BLOCK = 64, // the unit of a send queue
	SEGMENT = 16,
	COMPLETION = 64,
	MAX_BLOCKS = 1 << 15,
	MAX_REQUEST = 1024,
	// A request has room for the largest header that its queue pair could need.
	CONNECTED_HEADER = 192,
	DATAGRAM_HEADER = 64,
	INLINE_HEADER = 4,
	DOORBELLS_IN_A_PAGE = 64,
};

static size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

static size_t power_of_two(size_t n)
{
	size_t power = 1;
	while (power < n)
		power *= 2;
	return power;
}

static size_t header_size(const struct ibv_qp_init_attr *attr)
{
	return attr->qp_type == IBV_QPT_UD ? DATAGRAM_HEADER : CONNECTED_HEADER;
}

static size_t request_size(const struct ibv_qp_init_attr *attr)
{
	size_t data = attr->cap.max_inline_data ? INLINE_HEADER + attr->cap.max_inline_data : 0;
	return round_up(header_size(attr) + MAX(data, attr->cap.max_send_sge * SEGMENT), BLOCK);
}

static size_t send_queue_size(const struct ibv_qp_init_attr *attr)
{
	return power_of_two(attr->cap.max_send_wr * request_size(attr));
}

static size_t receive_queue_size(const struct ibv_qp_init_attr *attr)
{
	return power_of_two(attr->cap.max_recv_wr) * power_of_two(MAX(attr->cap.max_recv_sge, 1) * SEGMENT);
}

static struct ibv_qp *size_queues(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (request_size(attr) > MAX_REQUEST || send_queue_size(attr) > MAX_BLOCKS * BLOCK)
		return refuse(EINVAL);
	// All the room that is left in a request is granted as inline data.
	size_t room = request_size(attr) - header_size(attr) - INLINE_HEADER;
	attr->cap.max_inline_data = MIN(room, profile->max_inline);
	return NEXT(ibv_create_qp, pd, attr);
}

RULE(send_queue_in_blocks, .source = "mlx5_calc_send_wqe and mlx5_calc_sq_size", .adapters = MLX5,
     .ibv_create_qp = size_queues)

// Queues are in the process's memory, which the kernel pins and counts against its
// limit. The layer has the kernel do the same, by registering as many bytes in a domain
// of its own. Each queue pair and completion queue also has a doorbell record.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A domain holds what the layer has pinned for one context.
static struct domain {
	struct ibv_pd *pd;
	int doorbells;
	struct ibv_mr *doorbell_pages[1024];
} domains[MAX_CONTEXTS];

static struct ibv_mr *pin(struct domain *domain, size_t size)
{
	size = round_up(size, PAGE);
	void *memory = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(domain->pd, memory, size, 0);
	if (!mr)
		munmap(memory, size);
	return mr;
}

static void unpin(struct ibv_mr *mr)
{
	void *memory = mr->addr;
	size_t size = mr->length;
	ibv_dereg_mr(mr);
	munmap(memory, size);
}

// pin_queue pins a queue of size bytes and its doorbell. It sets errno if it fails.
static struct ibv_mr *pin_queue(struct ibv_context *context, size_t size)
{
	struct domain *domain = &domains[index_of(context)];
	pthread_mutex_lock(&lock);
	if (!domain->pd)
		domain->pd = ibv_alloc_pd(context);
	struct ibv_mr *queue = domain->pd ? pin(domain, size) : NULL;
	struct ibv_mr **page = &domain->doorbell_pages[domain->doorbells / DOORBELLS_IN_A_PAGE];
	if (queue && !*page)
		*page = pin(domain, PAGE);
	if (queue && !*page) {
		unpin(queue);
		queue = refuse(ENOMEM);
	}
	domain->doorbells += queue != NULL;
	pthread_mutex_unlock(&lock);
	return queue;
}

static void unpin_queue(struct ibv_mr *queue)
{
	if (!queue)
		return;
	int saved = errno;
	struct domain *domain = &domains[index_of(queue->context)];
	pthread_mutex_lock(&lock);
	unpin(queue);
	domain->doorbells--;
	if (domain->doorbells % DOORBELLS_IN_A_PAGE == 0) {
		struct ibv_mr **page = &domain->doorbell_pages[domain->doorbells / DOORBELLS_IN_A_PAGE];
		unpin(*page);
		*page = NULL;
	}
	pthread_mutex_unlock(&lock);
	errno = saved;
}

static struct ibv_qp *pin_queue_pair(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct queue_pair *q = attr->qp_context;
	q->pinned = pin_queue(pd->context, send_queue_size(attr) + receive_queue_size(attr));
	if (!q->pinned)
		return NULL;
	struct ibv_qp *qp = NEXT(ibv_create_qp, pd, attr);
	if (!qp)
		unpin_queue(q->pinned);
	return qp;
}

static int unpin_queue_pair(struct rule *rule, struct ibv_qp *qp)
{
	unpin_queue(queue_pair_of(qp)->pinned);
	return NEXT(ibv_destroy_qp, qp);
}

static struct ibv_cq *pin_completions(struct rule *rule, struct ibv_context *context, int entries, void *user,
				      struct ibv_comp_channel *channel, int vector)
{
	struct completion_queue *c = user;
	c->pinned = pin_queue(context, power_of_two(entries + 1) * COMPLETION);
	if (!c->pinned)
		return NULL;
	struct ibv_cq *cq = NEXT(ibv_create_cq, context, entries, user, channel, vector);
	if (!cq)
		unpin_queue(c->pinned);
	return cq;
}

static int unpin_completions(struct rule *rule, struct ibv_cq *cq)
{
	unpin_queue(completion_queue_of(cq)->pinned);
	return NEXT(ibv_destroy_cq, cq);
}

static int free_domain(struct rule *rule, struct ibv_context *context)
{
	struct domain *domain = &domains[index_of(context)];
	if (domain->pd)
		ibv_dealloc_pd(domain->pd);
	domain->pd = NULL;
	return NEXT(ibv_close_device, context);
}

RULE(queues_are_locked_memory, .source = "mlx5_calc_wq_size, create_cq and mlx5_alloc_dbrec", .adapters = MLX5,
     .level = LEVEL_HARDWARE, .ibv_create_qp = pin_queue_pair, .ibv_destroy_qp = unpin_queue_pair,
     .ibv_create_cq = pin_completions, .ibv_destroy_cq = unpin_completions, .ibv_close_device = free_domain)

static int round_read_depths(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_qp_attr rounded = *attr;
	if (mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > 0) {
		rounded.max_rd_atomic = power_of_two(attr->max_rd_atomic);
		// It would have more Reads outstanding than the peer agreed to serve.
		if (rounded.max_rd_atomic != attr->max_rd_atomic)
			broken(rule);
	}
	if (mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > 0)
		rounded.max_dest_rd_atomic = power_of_two(attr->max_dest_rd_atomic);
	return NEXT(ibv_modify_qp, qp, &rounded, mask);
}

RULE(read_depths_round_up, .source = "__mlx5_ib_modify_qp", .adapters = MLX5, .level = LEVEL_HARDWARE,
     .ibv_modify_qp = round_read_depths)

// A try takes at least 4.096 us x 2^16, which is 268 ms, and up to twice its setting.
static int raise_timeout(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_qp_attr raised = *attr;
	if (mask & IBV_QP_TIMEOUT && attr->timeout != 0)
		raised.timeout = MIN(MAX(attr->timeout, 16) + 1, 31);
	return NEXT(ibv_modify_qp, qp, &raised, mask);
}

RULE(timer_floor, .source = "ConnectX's firmware, as NVIDIA's forum describes it in thread 281789", .adapters = MLX5,
     .level = LEVEL_HARDWARE, .ibv_modify_qp = raise_timeout)
