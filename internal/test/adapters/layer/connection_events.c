// The rules for the connection events of iWARP adapters. Linux passes on the status and
// the read depths that a driver reports, and each driver has its own habits.
#include "layer.h"

// siw reports a failure of TCP from rdma_connect, and adapters report it as an event. To
// raise one, a second identifier on the same channel resolves the local address, and its
// event is rewritten.
struct failure {
	struct rdma_cm_id *helper;
	struct rdma_cm_id *dialer; // NULL once it has been destroyed
	struct rdma_cm_event *event;
	int error;
	uint8_t data[UINT8_MAX], data_length;
	struct failure *next;
};

static pthread_mutex_t failures_lock = PTHREAD_MUTEX_INITIALIZER;
static struct failure *failures;

// set_status gives an event the kind that cma_iw_handler derives from a driver's error.
static void set_status(struct rdma_cm_event *event, int error) {
	event->status = -error;
	if (error == ECONNRESET || error == ECONNREFUSED)
		event->event = RDMA_CM_EVENT_REJECTED;
	else if (error == ETIMEDOUT)
		event->event = RDMA_CM_EVENT_UNREACHABLE;
	else
		event->event = RDMA_CM_EVENT_CONNECT_ERROR;
}

// fail_later makes a dial end with an event, and returns rdma_connect's result.
static int fail_later(struct rdma_cm_id *id, const struct rdma_conn_param *param, int error) {
	struct failure *f = calloc(1, sizeof(*f));
	if (!f || rdma_create_id(id->channel, &f->helper, NULL, RDMA_PS_TCP))
		abort();
	f->dialer = id;
	f->error = error;
	// irdma keeps the request's private data and the reply's in one buffer, and
	// irdma_get_cmevent_info attaches that to every reply event.
	if (profile->adapter == IRDMA_IWARP && param->private_data_len) {
		f->data_length = param->private_data_len;
		memcpy(f->data, param->private_data, f->data_length);
	}
	pthread_mutex_lock(&failures_lock);
	f->next = failures;
	failures = f;
	pthread_mutex_unlock(&failures_lock);
	if (rdma_resolve_addr(f->helper, NULL, rdma_get_local_addr(id), 10000))
		abort();
	return 0;
}

static int connect_fails_by_event(struct rule *rule, struct rdma_cm_id *id, struct rdma_conn_param *param) {
	int result = NEXT(rdma_connect, id, param);
	int error = errno;
	if (result == 0)
		return 0;
	if (error == ECONNREFUSED || error == ECONNRESET || error == EPIPE)
		return fail_later(id, param, ECONNRESET);
	if (error == EHOSTUNREACH || error == ETIMEDOUT)
		return fail_later(id, param, profile->adapter == IRDMA_IWARP ? ECONNRESET : error);
	return result;
}

static int deliver_failure(struct rule *rule, struct rdma_event_channel *channel, struct rdma_cm_event **out) {
	int result = NEXT(rdma_get_cm_event, channel, out);
	if (result != 0)
		return result;
	struct rdma_cm_event *event = *out;
	// siw gives this for an MPA rejection. It also does for a close in place of the reply,
	// which cannot be told apart here.
	if (event->event == RDMA_CM_EVENT_REJECTED && event->status == -ECONNRESET)
		set_status(event, ECONNREFUSED);
	pthread_mutex_lock(&failures_lock);
	for (struct failure *f = failures; f; f = f->next) {
		if (f->helper != event->id)
			continue;
		f->event = event;
		if (f->dialer) {
			event->id = f->dialer;
			set_status(event, f->error);
			event->param.conn.private_data = f->data_length ? f->data : NULL;
			event->param.conn.private_data_len = f->data_length;
		}
		break;
	}
	pthread_mutex_unlock(&failures_lock);
	return 0;
}

static int free_failure(struct rule *rule, struct rdma_cm_event *event) {
	pthread_mutex_lock(&failures_lock);
	struct failure **link = &failures;
	while (*link && (*link)->event != event)
		link = &(*link)->next;
	struct failure *f = *link;
	if (f)
		*link = f->next;
	pthread_mutex_unlock(&failures_lock);
	int result = NEXT(rdma_ack_cm_event, event);
	if (f) {
		rdma_destroy_id(f->helper);
		free(f);
	}
	return result;
}

static int forget_dialer(struct rule *rule, struct rdma_cm_id *id) {
	pthread_mutex_lock(&failures_lock);
	for (struct failure *f = failures; f; f = f->next) {
		if (f->dialer == id)
			f->dialer = NULL;
	}
	pthread_mutex_unlock(&failures_lock);
	return NEXT(rdma_destroy_id, id);
}

RULE(closed_port_is_reset_and_rejection_is_refused,
     .source = "cxgb4 status2errno and process_mpa_reply; irdma irdma_event_connect_error and irdma_cm_event_handler",
     .adapters = OVER_SIW, .rdma_connect = connect_fails_by_event, .rdma_get_cm_event = deliver_failure,
     .rdma_ack_cm_event = free_failure, .rdma_destroy_id = forget_dialer)

static int connect_without_neighbour(struct rule *rule, struct rdma_cm_id *id, struct rdma_conn_param *param) {
	return fail_later(id, param, EHOSTUNREACH);
}

// A test turns this on under cxgb4, whose own ARP request then goes unanswered.
RULE(arp_failure_is_a_connect_error, .source = "cxgb4 act_open_req_arp_failure",
     .rdma_connect = connect_without_neighbour)

static int swap_depths(struct rule *rule, struct rdma_event_channel *channel, struct rdma_cm_event **out) {
	int result = NEXT(rdma_get_cm_event, channel, out);
	if (result == 0 && (*out)->event == RDMA_CM_EVENT_ESTABLISHED) {
		struct rdma_conn_param *param = &(*out)->param.conn;
		uint8_t ird = param->initiator_depth;
		param->initiator_depth = param->responder_resources;
		param->responder_resources = ird;
	}
	return result;
}

RULE(established_swaps_depths, .source = "cxgb4 connect_reply_upcall and established_upcall", .adapters = CXGB4,
     .rdma_get_cm_event = swap_depths)

// SIW_DEPTH is the most Reads that the device beneath has in flight each way.
#define SIW_DEPTH 128

static int hide_depths(struct rule *rule, struct rdma_event_channel *channel, struct rdma_cm_event **out) {
	int result = NEXT(rdma_get_cm_event, channel, out);
	if (result == 0 && (*out)->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		(*out)->param.conn.initiator_depth = MIN(profile->max_responder, SIW_DEPTH);
		(*out)->param.conn.responder_resources = 0;
	}
	return result;
}

// siw lowers the depth of this end's own Reads to what the peer serves, as irdma does.
static int accept_with_own_depths(struct rule *rule, struct rdma_cm_id *id, struct rdma_conn_param *param) {
	struct rdma_conn_param own = *param;
	own.responder_resources = MIN(profile->max_responder, SIW_DEPTH);
	own.initiator_depth = MIN(profile->max_initiator, SIW_DEPTH);
	return NEXT(rdma_accept, id, &own);
}

RULE(request_lacks_depths, .source = "irdma irdma_send_cm_event, irdma_make_cm_node and irdma_accept",
     .adapters = IRDMA_IWARP, .rdma_get_cm_event = hide_depths, .rdma_accept = accept_with_own_depths)
