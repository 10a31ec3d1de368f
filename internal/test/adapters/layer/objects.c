// What the layer does under every profile: it takes over the data path, copies work
// requests for the rules to change, and keeps track of objects.
#include "layer.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The functions of the data path and of windows are not exported. They are in a table in each context.

struct ibv_mw *strict_ibv_alloc_mw(struct ibv_pd *, enum ibv_mw_type);
int strict_ibv_bind_mw(struct ibv_qp *, struct ibv_mw *, struct ibv_mw_bind *);
int strict_ibv_post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
int strict_ibv_post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
int strict_ibv_poll_cq(struct ibv_cq *, int, struct ibv_wc *);
int strict_ibv_req_notify_cq(struct ibv_cq *, int);

static struct {
	struct ibv_context *_Atomic context;
	struct ibv_context_ops real;
} contexts[MAX_CONTEXTS];

size_t index_of(struct ibv_context *context)
{
	for (size_t i = 0; i < LENGTH(contexts); i++)
		if (contexts[i].context == context)
			return i;
	abort();
}

static struct ibv_context *open_device(struct rule *rule, struct ibv_device *device)
{
	struct ibv_context *context = NEXT(ibv_open_device, device);
	if (!context)
		return NULL;
	pthread_mutex_lock(&lock);
	size_t unused = index_of(NULL);
	contexts[unused].real = context->ops;
	contexts[unused].context = context;
	pthread_mutex_unlock(&lock);
	context->ops.alloc_mw = strict_ibv_alloc_mw;
	context->ops.bind_mw = strict_ibv_bind_mw;
	context->ops.post_send = strict_ibv_post_send;
	context->ops.post_recv = strict_ibv_post_recv;
	context->ops.poll_cq = strict_ibv_poll_cq;
	context->ops.req_notify_cq = strict_ibv_req_notify_cq;
	return context;
}

static int close_device(struct rule *rule, struct ibv_context *context)
{
	contexts[index_of(context)].context = NULL;
	return NEXT(ibv_close_device, context);
}

EXPORT int control_open_devices(void)
{
	int n = 0;
	for (size_t i = 0; i < LENGTH(contexts); i++)
		n += contexts[i].context != NULL;
	return n;
}

static struct ibv_mw *real_alloc_mw(struct rule *rule, struct ibv_pd *pd, enum ibv_mw_type type)
{
	return contexts[index_of(pd->context)].real.alloc_mw(pd, type);
}

static int real_bind_mw(struct rule *rule, struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	return contexts[index_of(qp->context)].real.bind_mw(qp, mw, bind);
}

static int real_post_send(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return contexts[index_of(qp->context)].real.post_send(qp, wr, bad);
}

static int real_post_recv(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return contexts[index_of(qp->context)].real.post_recv(qp, wr, bad);
}

static int real_poll_cq(struct rule *rule, struct ibv_cq *cq, int n, struct ibv_wc *wcs)
{
	return contexts[index_of(cq->context)].real.poll_cq(cq, n, wcs);
}

static int real_req_notify_cq(struct rule *rule, struct ibv_cq *cq, int solicited)
{
	return contexts[index_of(cq->context)].real.req_notify_cq(cq, solicited);
}

struct region {
	struct ibv_mr *mr;
	uint64_t start; // the address that requests use for its first byte
	int access;
	struct region *next;
};

// regions is a hash table by local key. The lock guards it.
static struct region *regions[256];

// The low byte of a key is not part of its index in rxe and siw.
static struct region **bucket_of(uint32_t key) { return &regions[(key >> 8) % LENGTH(regions)]; }

static struct ibv_mr *add_region(struct ibv_mr *mr, uint64_t start, int access)
{
	if (!mr)
		return NULL;
	struct region *region = malloc(sizeof(*region)), **bucket = bucket_of(mr->lkey);
	pthread_mutex_lock(&lock);
	*region = (struct region){.mr = mr, .start = start, .access = access, .next = *bucket};
	*bucket = region;
	pthread_mutex_unlock(&lock);
	return mr;
}

static struct ibv_mr *reg_mr(struct rule *rule, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return add_region(NEXT(ibv_reg_mr, pd, addr, length, access), (uintptr_t)addr, access);
}

static struct ibv_mr *reg_mr_iova(struct rule *rule, struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				  int access)
{
	return add_region(NEXT(ibv_reg_mr_iova, pd, addr, length, iova, access), iova, access);
}

static struct ibv_mr *reg_mr_iova2(struct rule *rule, struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				   unsigned access)
{
	return add_region(NEXT(ibv_reg_mr_iova2, pd, addr, length, iova, access), iova, access);
}

static struct ibv_mr *reg_dmabuf_mr(struct rule *rule, struct ibv_pd *pd, uint64_t offset, size_t length,
				    uint64_t iova, int fd, int access)
{
	return add_region(NEXT(ibv_reg_dmabuf_mr, pd, offset, length, iova, fd, access), iova, access);
}

static int remove_region(struct rule *rule, struct ibv_mr *mr)
{
	pthread_mutex_lock(&lock);
	for (struct region **link = bucket_of(mr->lkey); *link; link = &(*link)->next) {
		struct region *region = *link;
		if (region->mr == mr) {
			*link = region->next;
			free(region);
			break;
		}
	}
	pthread_mutex_unlock(&lock);
	return NEXT(ibv_dereg_mr, mr);
}

int access_of(struct ibv_pd *pd, const struct ibv_sge *segment)
{
	int access = -1;
	pthread_mutex_lock(&lock);
	for (struct region *region = *bucket_of(segment->lkey); region; region = region->next) {
		struct ibv_mr *mr = region->mr;
		uint64_t start = region->start;
		bool holds = segment->addr >= start && segment->addr + segment->length <= start + mr->length;
		if (mr->pd == pd && mr->lkey == segment->lkey && holds)
			access = region->access;
	}
	pthread_mutex_unlock(&lock);
	return access;
}

// control_regions stores the length and the rights of up to max regions, and returns how many there are.
EXPORT int control_regions(uint64_t (*list)[2], int max)
{
	int n = 0;
	pthread_mutex_lock(&lock);
	for (size_t i = 0; i < LENGTH(regions); i++) {
		for (struct region *region = regions[i]; region; region = region->next, n++) {
			if (n < max) {
				list[n][0] = region->mr->length;
				list[n][1] = region->access;
			}
		}
	}
	pthread_mutex_unlock(&lock);
	return n;
}

RULE(track_objects, .adapters = ALWAYS, .level = LEVEL_EXIT, .ibv_open_device = open_device,
     .ibv_close_device = close_device, .ibv_reg_mr = reg_mr, .ibv_reg_mr_iova = reg_mr_iova,
     .ibv_reg_mr_iova2 = reg_mr_iova2, .ibv_reg_dmabuf_mr = reg_dmabuf_mr, .ibv_dereg_mr = remove_region,
     .ibv_alloc_mw = real_alloc_mw, .ibv_bind_mw = real_bind_mw,
     .ibv_post_send = real_post_send, .ibv_post_recv = real_post_recv, .ibv_poll_cq = real_poll_cq,
     .ibv_req_notify_cq = real_req_notify_cq)

uint64_t length_of(const struct ibv_sge *segments, int n)
{
	uint64_t length = 0;
	for (int i = 0; i < n; i++)
		length += segments[i].length;
	return length;
}

// COPY_CHAIN defines a hook that posts a copy of a chain of struct request.
#define COPY_CHAIN(hook, post, request)                                                               \
	static int hook(struct rule *rule, struct ibv_qp *qp, struct request *chain, struct request **bad) \
	{                                                                                                 \
		int n = 0;                                                                                    \
		for (struct request *wr = chain; wr; wr = wr->next)                                           \
			n++;                                                                                      \
		struct {                                                                                      \
			struct request wr, *original;                                                             \
			struct ibv_sge segments[MAX_SEGMENTS];                                                    \
		} *copies = malloc(n * sizeof(*copies)), *copy = copies;                                      \
		for (struct request *wr = chain; wr; wr = wr->next, copy++) {                                 \
			copy->original = wr;                                                                      \
			copy->wr = *wr;                                                                           \
			copy->wr.next = wr->next ? &copy[1].wr : NULL;                                            \
			copy->wr.sg_list = copy->segments;                                                        \
			copy->segments[0] = wr->sg_list ? wr->sg_list[0] : (struct ibv_sge){};                    \
			for (int i = 1; i < MIN(wr->num_sge, MAX_SEGMENTS); i++)                                  \
				copy->segments[i] = wr->sg_list[i];                                                   \
		}                                                                                             \
		struct request *refused = &copies[0].wr;                                                      \
		int error = NEXT(post, qp, &copies[0].wr, &refused);                                          \
		for (int i = 0; error && i < n; i++)                                                          \
			if (refused == &copies[i].wr)                                                             \
				*bad = copies[i].original;                                                            \
		free(copies);                                                                                 \
		return error;                                                                                 \
	}

COPY_CHAIN(copy_sends, ibv_post_send, ibv_send_wr)
COPY_CHAIN(copy_receives, ibv_post_recv, ibv_recv_wr)

static struct ibv_qp *add_queue_pair(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct queue_pair *q = calloc(1, sizeof(*q));
	attr->qp_context = q;
	struct ibv_qp *qp = NEXT(ibv_create_qp, pd, attr);
	attr->qp_context = NULL;
	if (!qp) {
		free(q);
		return NULL;
	}
	qp->qp_context = q;
	q->qp = qp;
	q->granted = attr->cap;
	q->signaled = calloc(q->granted.max_send_wr + 1, sizeof(*q->signaled));
	completion_queue_of(qp->send_cq)->owner = q;
	return qp;
}

static int remove_queue_pair(struct rule *rule, struct ibv_qp *qp)
{
	struct queue_pair *q = queue_pair_of(qp);
	struct completion_queue *c = completion_queue_of(qp->send_cq);
	int error = NEXT(ibv_destroy_qp, qp);
	if (error)
		return error;
	c->owner = NULL;
	free(q->signaled);
	free(q);
	return 0;
}

static struct ibv_cq *add_completion_queue(struct rule *rule, struct ibv_context *context, int entries, void *unused,
					   struct ibv_comp_channel *channel, int vector)
{
	struct completion_queue *c = calloc(1, sizeof(*c));
	struct ibv_cq *cq = NEXT(ibv_create_cq, context, entries, c, channel, vector);
	if (!cq)
		free(c);
	return cq;
}

static int remove_completion_queue(struct rule *rule, struct ibv_cq *cq)
{
	struct completion_queue *c = completion_queue_of(cq);
	int error = NEXT(ibv_destroy_cq, cq);
	if (!error)
		free(c);
	return error;
}

RULE(copy_requests, .adapters = ALWAYS, .level = LEVEL_ENTRY, .ibv_post_send = copy_sends,
     .ibv_post_recv = copy_receives)

RULE(track_queues, .adapters = ALWAYS, .level = LEVEL_ENTRY, .ibv_create_qp = add_queue_pair,
     .ibv_destroy_qp = remove_queue_pair, .ibv_create_cq = add_completion_queue,
     .ibv_destroy_cq = remove_completion_queue)

int refuse_send(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr *wr,
		struct ibv_send_wr **bad, int error)
{
	if (chain != wr) {
		struct ibv_send_wr *last = chain;
		while (last->next != wr)
			last = last->next;
		last->next = NULL;
		int earlier = NEXT(ibv_post_send, qp, chain, bad);
		if (earlier)
			return earlier;
	}
	*bad = wr;
	return error;
}
