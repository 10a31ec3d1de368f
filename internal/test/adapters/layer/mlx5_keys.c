// mlx5 gives a new region the key of the one that was freed last. rxe chooses its own
// keys, so this rule shows the caller other remote keys, and turns them back as requests
// are posted. That needs both ends in one process, so a test has to turn it on.
#include "layer.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A key is in use if it has a region. The list has the most recently freed first.
static struct key {
	uint32_t shown, real;
	struct ibv_mr *mr;
	struct key *next;
} *keys;

static void forget_keys(void)
{
	while (keys) {
		struct key *key = keys;
		keys = key->next;
		free(key);
	}
}

static struct ibv_mr *give_key(struct ibv_mr *mr)
{
	static uint32_t last_new = 0xa0000000; // above any key of rxe's
	if (!mr)
		return NULL;
	pthread_mutex_lock(&lock);
	struct key *key = keys;
	while (key && key->mr)
		key = key->next;
	if (!key) {
		last_new += 0x100;
		key = malloc(sizeof(*key));
		*key = (struct key){.shown = last_new, .next = keys};
		keys = key;
	}
	key->mr = mr;
	key->real = mr->rkey;
	mr->rkey = key->shown;
	pthread_mutex_unlock(&lock);
	return mr;
}

static struct ibv_mr *reg_mr(struct rule *rule, struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return give_key(NEXT(ibv_reg_mr, pd, addr, length, access));
}

static struct ibv_mr *reg_mr_iova(struct rule *rule, struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				  int access)
{
	return give_key(NEXT(ibv_reg_mr_iova, pd, addr, length, iova, access));
}

static struct ibv_mr *reg_mr_iova2(struct rule *rule, struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				   unsigned access)
{
	return give_key(NEXT(ibv_reg_mr_iova2, pd, addr, length, iova, access));
}

static struct ibv_mr *reg_dmabuf_mr(struct rule *rule, struct ibv_pd *pd, uint64_t offset, size_t length,
				    uint64_t iova, int fd, int access)
{
	return give_key(NEXT(ibv_reg_dmabuf_mr, pd, offset, length, iova, fd, access));
}

static int dereg_mr(struct rule *rule, struct ibv_mr *mr)
{
	pthread_mutex_lock(&lock);
	for (struct key **link = &keys; *link; link = &(*link)->next) {
		struct key *key = *link;
		if (key->mr == mr) {
			key->mr = NULL;
			*link = key->next;
			key->next = keys;
			keys = key;
			break;
		}
	}
	pthread_mutex_unlock(&lock);
	return NEXT(ibv_dereg_mr, mr);
}

static int post_send(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	pthread_mutex_lock(&lock);
	for (struct ibv_send_wr *wr = chain; wr; wr = wr->next) {
		if (wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM)
			continue;
		for (struct key *key = keys; key; key = key->next)
			if (key->mr && key->shown == wr->wr.rdma.rkey)
				wr->wr.rdma.rkey = key->real;
	}
	pthread_mutex_unlock(&lock);
	return NEXT(ibv_post_send, qp, chain, bad);
}

RULE(freed_key_comes_back, .source = "mlx5's pop_mkey_locked", .level = LEVEL_HARDWARE, .reset = forget_keys,
     .ibv_reg_mr = reg_mr, .ibv_reg_mr_iova = reg_mr_iova, .ibv_reg_mr_iova2 = reg_mr_iova2,
     .ibv_reg_dmabuf_mr = reg_dmabuf_mr, .ibv_dereg_mr = dereg_mr, .ibv_post_send = post_send)
