// The strict layer stands between the Go binding and rdma-core, and makes rxe or siw
// behave as an adapter's driver would. docs/testing.md says how to write a rule.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

// EXPORT marks a function that Go looks up. The binding calls strict_NAME in place
// of the real NAME.
#define EXPORT __attribute__((visibility("default")))

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LENGTH(array) (sizeof(array) / sizeof(*(array)))

// Each profile is one bit, so that a rule can name several.
enum adapter {
	MLX5_PF = 1 << 0,
	MLX5_VF = 1 << 1,
	IRDMA_ROCE = 1 << 2,
	IRDMA_IWARP = 1 << 3,
	BNXT_RE = 1 << 4,
	CXGB4 = 1 << 5,
	HFI1 = 1 << 6,
	MANA = 1 << 7,
	// NO_ADAPTER is the profile that leaves the device as it is.
	NO_ADAPTER = 1 << 8,

	MLX5 = MLX5_PF | MLX5_VF,
	IRDMA = IRDMA_ROCE | IRDMA_IWARP,
	OVER_SIW = IRDMA_IWARP | CXGB4,
	OVER_RXE = MLX5 | IRDMA_ROCE | BNXT_RE | HFI1 | MANA,
	EVERY_ADAPTER = OVER_SIW | OVER_RXE,
	ALWAYS = EVERY_ADAPTER | NO_ADAPTER,
};

// A profile holds what an adapter reports of itself, and the limits that it enforces.
struct profile {
	const char *name;
	enum adapter adapter;
	uint32_t vendor, part;
	int max_wr, max_cqe;
	int max_send_sge, max_recv_sge, max_read_sge;
	int max_responder, max_initiator;
	uint32_t max_inline, max_message;
};

// profile is the one in use, for every device of the process.
extern const struct profile *profile;
const struct profile *find_profile(const char *name);

// A call passes through the rules in the order of their levels.
enum level {
	LEVEL_ENTRY = -1, // copies work requests, so that rules may change them
	LEVEL_DRIVER,     // the default: what the adapter's library or driver does
	LEVEL_HARDWARE,   // what the adapter does with the work that it is given
	LEVEL_FACE,       // shows another interconnect than the device has
	LEVEL_BENEATH,    // hides the faults of rxe and siw
	LEVEL_EXIT,       // keeps track of objects
};

// A rule is one thing that a driver does. It has a hook for each call that it cares
// about, under the call's name. A hook takes the rule and then the call's arguments.
struct rule {
	const char *name;
	// source names the driver's function that the rule comes from.
	const char *source;
	// adapters are the profiles that have the rule. With none, a test turns it on.
	unsigned adapters;
	enum level level;
	// reset, if set, clears the rule's own state when a test chooses a profile.
	void (*reset)(void);

#define HOOK(type, failure, name, params, args) type (*name)(struct rule *rule, UNWRAP params);
	CALLS(HOOK)
#undef HOOK

	// The layer sets the rest.
	_Atomic bool on;
	_Atomic unsigned times_broken;
	struct rule *next;
};

// RULE defines a rule. Its arguments after the first initialize a struct rule.
#define RULE(id, ...)                                  \
	static struct rule rule_##id = {.name = #id, __VA_ARGS__}; \
	__attribute__((constructor(200))) static void add_##id(void) { add_rule(&rule_##id); }
void add_rule(struct rule *rule);

// NEXT, in a hook, makes a call through the rules after this one and then for real.
#define NEXT(name, ...) after_##name(rule, __VA_ARGS__)
#define AFTER(type, failure, name, params, args) type after_##name(struct rule *rule, UNWRAP params);
CALLS(AFTER)
#undef AFTER

// broken records that the caller did what the adapter would punish. It fails the
// test, unless the test asks for it. The rule goes on to do what the adapter would.
void broken(struct rule *rule);

// refuse sets errno, and returns NULL.
void *refuse(int error);

// The hooks of ibv_post_send and ibv_post_recv get a copy of the caller's chain, which
// they may change. Each request has room for MAX_SEGMENTS. The first segment is
// copied even if num_sge is 0, since some drivers read it.
#define MAX_SEGMENTS 32

// NO_SUCH_KEY, as a segment's key, makes the device beneath fail the queue pair.
#define NO_SUCH_KEY 0xffffff00

// length_of returns the sum of the lengths of n segments.
uint64_t length_of(const struct ibv_sge *segments, int n);

// index_of returns a number below MAX_CONTEXTS that no other open context has.
size_t index_of(struct ibv_context *context);
#define MAX_CONTEXTS 32

// A queue_pair is what the layer knows of a struct ibv_qp.
struct queue_pair {
	struct ibv_qp *qp;
	struct ibv_qp_cap granted;
	// failed means that the library has learnt that the queue pair is in error.
	_Atomic bool failed;

	// posted counts the requests of the send queue, and retired those that a polled
	// completion has covered. Each count also has one for Reads alone.
	struct progress {
		_Atomic uint64_t requests, reads;
	} posted, retired;
	// signaled is a ring. It has the value of posted after each signaled request.
	struct progress *signaled;
	_Atomic uint64_t signaled_in, signaled_out;

	// Each of the rest belongs to one rule.
	struct ibv_mr *pinned;
	struct ibv_sge last_receive;
	uint32_t first_send_psn, first_receive_psn;
};

// A completion_queue is what the layer knows of a struct ibv_cq. The binding gives
// each queue pair one of its own.
struct completion_queue {
	struct queue_pair *owner;

	// Each of the rest belongs to one rule.
	struct ibv_mr *pinned;
	bool armed_before, arm_deferred;
};

static inline struct queue_pair *queue_pair_of(struct ibv_qp *qp) { return qp->qp_context; }
static inline struct completion_queue *completion_queue_of(struct ibv_cq *cq) { return cq->cq_context; }

// refuse_send refuses wr with error, after posting the requests of the chain before it.
int refuse_send(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr *wr,
		struct ibv_send_wr **bad, int error);

static inline bool is_inline(const struct ibv_send_wr *wr) { return wr->send_flags & IBV_SEND_INLINE; }

// ignore_inline_flag makes wr take its bytes by their key, and later. That breaks the
// rule if the caller asked for inline data. ignore_inline_flags is a hook that does so
// for every request.
void ignore_inline_flag(struct rule *rule, struct ibv_send_wr *wr);
int ignore_inline_flags(struct rule *rule, struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad);

// access_of returns the rights of the region of pd that has the segment's key and
// holds all of it, or -1 if there is none.
int access_of(struct ibv_pd *pd, const struct ibv_sge *segment);
