// The InfiniBand face of the connection manager. It stands in for IPoIB, which turns
// addresses into GIDs, and for the kernel's client of the subnet administrator.
#include "infiniband.h"

#include <poll.h>
#include <unistd.h>

#define DEFAULT_PARTITION 0x7fff
#define EXACTLY (2 << 6) // the selector in the top bits of an MTU, a rate or a lifetime
#define CODE_MASK 0x3f
#define REVERSIBLE (1 << 7)

// An identifier is what the face knows of a struct rdma_cm_id.
struct identifier {
	struct rdma_cm_id *id;
	struct identifier *next;
	uint8_t tos;
	struct ibv_sa_path_rec path;
	// route_error is why there is no path.
	int route_error;
};

static struct identifier *identifiers;
static pthread_mutex_t identifiers_lock = PTHREAD_MUTEX_INITIALIZER;

// identifier_of adds the identifier if it is new.
static struct identifier *identifier_of(struct rdma_cm_id *id)
{
	pthread_mutex_lock(&identifiers_lock);
	struct identifier *found = identifiers;
	while (found && found->id != id)
		found = found->next;
	if (!found) {
		found = calloc(1, sizeof *found);
		*found = (struct identifier){.id = id, .next = identifiers};
		identifiers = found;
	}
	pthread_mutex_unlock(&identifiers_lock);
	return found;
}

// An event may be handled while its identifier is being destroyed, so entries are never
// freed. One is cleared when its address is used again.
static void clear(struct rdma_cm_id *id)
{
	struct identifier *state = identifier_of(id);
	state->tos = 0;
	state->route_error = 0;
	state->path = (struct ibv_sa_path_rec){};
}

static int create_id(struct rule *rule, struct rdma_event_channel *channel, struct rdma_cm_id **id, void *user,
                     enum rdma_port_space space)
{
	int result = NEXT(rdma_create_id, channel, id, user, space);
	if (result == 0)
		clear(*id);
	return result;
}

static int fail(int error)
{
	errno = error;
	return -1;
}

// show_gids gives an identifier the GIDs of its addresses. It returns the peer's port.
static const struct subnet_port *show_gids(struct rdma_cm_id *id)
{
	struct rdma_ib_addr *gids = &id->route.addr.addr.ibaddr;
	union ibv_gid address = gid_of_address(&id->route.addr.dst_addr);
	const struct subnet_port *peer = port_at_address(&address);
	gids->sgid = OWN_PORT->gid;
	gids->dgid = peer ? peer->gid : (union ibv_gid){};
	gids->pkey = 0xffff;
	return peer;
}

static int bind_addr(struct rule *rule, struct rdma_cm_id *id, struct sockaddr *address)
{
	int result = NEXT(rdma_bind_addr, id, address);
	if (result == 0 && has_face(id->verbs))
		show_gids(id);
	return result;
}

// route_of returns how packets follow a path, as ib_init_ah_attr_from_path does.
static struct ibv_ah_attr route_of(const struct ibv_sa_path_rec *path)
{
	struct ibv_ah_attr attr = {
		.dlid = ntohs(path->dlid),
		.src_path_bits = ntohs(path->slid) % LIDS_PER_PORT,
		.sl = path->sl,
		.static_rate = path->rate,
		.is_global = path->hop_limit > 0,
		.port_num = 1,
	};
	if (attr.is_global) {
		attr.grh.dgid = path->dgid;
		attr.grh.flow_label = ntohl(path->flow_label);
		attr.grh.hop_limit = path->hop_limit;
		attr.grh.traffic_class = path->traffic_class;
	}
	return attr;
}

// set_path gives an identifier an InfiniBand path, and the kernel a RoCE path in its
// place. A connection request has the traffic class and the flow label of that path,
// from which path_of_request recovers this one.
static int set_path(struct rule *rule, struct rdma_cm_id *id, const struct ibv_path_record *record)
{
	struct ibv_sa_path_rec *path = &identifier_of(id)->path;
	*path = (struct ibv_sa_path_rec){
		.sgid = record->sgid,
		.dgid = record->dgid,
		.slid = record->slid,
		.dlid = record->dlid,
		.flow_label = htonl(ntohl(record->flowlabel_hoplimit) >> 8),
		.hop_limit = ntohl(record->flowlabel_hoplimit) & 0xff,
		.traffic_class = record->tclass,
		.pkey = record->pkey,
		.sl = ntohs(record->qosclass_sl) & 0xf,
		.mtu = record->mtu & CODE_MASK,
		.rate = record->rate & CODE_MASK,
		.packet_life_time = record->packetlifetime & CODE_MASK,
	};
	struct ibv_ah_attr route = route_of(path);
	uint32_t label = path->hop_limit << 12 | path->traffic_class << 4 | (path->mtu & 0xf);
	struct ibv_path_data roce = {.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL};
	roce.path = (struct ibv_path_record){
		.sgid = gid_of_address(&id->route.addr.src_addr),
		.dgid = gid_of_address(&id->route.addr.dst_addr),
		.flowlabel_hoplimit = htonl(label << 8 | 64),
		.tclass = pack_route(&route),
		.reversible_numpath = REVERSIBLE | 1,
		.pkey = 0xffff,
		.mtu = EXACTLY | IBV_MTU_1024,
		.rate = record->rate,
		.packetlifetime = record->packetlifetime,
	};
	return NEXT(rdma_set_option, id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &roce, sizeof roce);
}

// path_of_request returns the path back to a dialer, given the RoCE path of its request.
static struct ibv_sa_path_rec path_of_request(const struct ibv_sa_path_rec *roce, const struct subnet_port *dialer)
{
	struct packed_route route = unpack_route(roce->traffic_class);
	uint32_t label = ntohl(roce->flow_label);
	struct ibv_sa_path_rec path = *roce;
	path.sgid = OWN_PORT->gid;
	path.dgid = dialer->gid;
	path.slid = htons(OWN_PORT->lid + route.dest_bits);
	path.dlid = htons(dialer->lid + route.source_bits);
	path.sl = route.sl;
	path.flow_label = 0;
	path.hop_limit = label >> 12;
	path.traffic_class = label >> 4;
	path.mtu = label & 0xf;
	return path;
}

static int set_option(struct rule *rule, struct rdma_cm_id *id, int level, int name, void *value, size_t size)
{
	if (!has_face(id->verbs))
		return NEXT(rdma_set_option, id, level, name, value, size);
	if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_TOS) {
		identifier_of(id)->tos = *(uint8_t *)value;
		return 0;
	}
	if (level != RDMA_OPTION_IB)
		return NEXT(rdma_set_option, id, level, name, value, size);
	// ucma_set_ib_path takes only a path with these flags.
	const struct ibv_path_data *data = value;
	uint32_t flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
	if (size != sizeof *data || data->flags != flags)
		return fail(EINVAL);
	return set_path(rule, id, &data->path);
}

// The bits of a query that say which fields of its PathRecord count.
enum {
	BY_SERVICE_ID = 3 << 0,
	BY_GIDS = 3 << 2,
	BY_TRAFFIC_CLASS = 1 << 10,
	BY_REVERSIBLE = 1 << 11,
	BY_NUMBER_OF_PATHS = 1 << 12,
	BY_PARTITION = 1 << 13,
	BY_QOS_CLASS = 1 << 14,
};

// query_path asks the SA what cma_query_ib_route would. It returns 0 or an error number.
static int query_path(struct rdma_cm_id *id, int timeout_ms, struct ibv_path_record *record)
{
	const struct rdma_ib_addr *gids = &id->route.addr.addr.ibaddr;
	bool ipv4 = id->route.addr.dst_addr.sa_family == AF_INET;
	*record = (struct ibv_path_record){
		.service_id = htobe64((uint64_t)id->ps << 16 | ntohs(rdma_get_dst_port(id))),
		.sgid = gids->sgid,
		.dgid = gids->dgid,
		.pkey = gids->pkey,
		.reversible_numpath = REVERSIBLE | 1,
		.qosclass_sl = ipv4 ? htons(identifier_of(id)->tos << 4) : 0,
	};
	uint64_t mask = BY_SERVICE_ID | BY_GIDS | BY_REVERSIBLE | BY_NUMBER_OF_PATHS | BY_PARTITION;
	struct {
		struct ib_user_mad_header header;
		struct umad_sa_packet mad;
	} message = {};
	message.mad.mad_hdr = (struct umad_hdr){
		.base_version = UMAD_BASE_VERSION,
		.mgmt_class = UMAD_CLASS_SUBN_ADM,
		.class_version = UMAD_SA_CLASS_VERSION,
		.method = UMAD_METHOD_GET,
		.attr_id = htons(UMAD_SA_ATTR_PATH_REC),
	};
	message.mad.comp_mask = htobe64(mask | (ipv4 ? BY_QOS_CLASS : BY_TRAFFIC_CLASS));
	memcpy(message.mad.data, record, sizeof *record);

	struct pollfd relay = {.fd = open_relay(), .events = POLLIN};
	if (relay.fd < 0)
		return errno;
	message.header.addr.lid = htons(subnet.manager_lid);
	send(relay.fd, &message, sizeof message, 0);
	while (poll(&relay, 1, timeout_ms) < 0 && errno == EINTR) {
	}
	ssize_t n = recv(relay.fd, &message, sizeof message, 0);
	close(relay.fd);
	if (n < 0)
		return ETIMEDOUT;
	if (message.mad.mad_hdr.status != 0)
		return EINVAL; // the kernel's recv_handler makes this of every status
	amend_paths(&message.mad, n - sizeof message.header);
	memcpy(record, message.mad.data, sizeof *record);
	return 0;
}

// resolve_route waits for the SA, which the kernel does in the background. It sets a
// path even if it has none, for the sake of the event.
static int resolve_route(struct rule *rule, struct rdma_cm_id *id, int timeout_ms)
{
	if (!has_face(id->verbs))
		return NEXT(rdma_resolve_route, id, timeout_ms);
	struct ibv_path_record record;
	identifier_of(id)->route_error = query_path(id, timeout_ms, &record);
	return set_path(rule, id, &record);
}

static int connect_id(struct rule *rule, struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	if (!has_face(id->verbs))
		return NEXT(rdma_connect, id, param);
	// cm_init_av_by_path needs the partition, and cm_alloc_msg makes a handle of the path.
	const struct ibv_sa_path_rec *path = &identifier_of(id)->path;
	struct ibv_ah_attr route = route_of(path);
	if ((ntohs(path->pkey) & DEFAULT_PARTITION) != DEFAULT_PARTITION)
		return fail(ENOENT);
	if (is_refused(&route))
		return fail(EINVAL);
	union ibv_gid address = gid_of_address(&id->route.addr.dst_addr);
	bool arrives = receiver_of(&route) == port_at_address(&address);
	bool answer_arrives = port_at_lid(ntohs(path->slid)) == OWN_PORT;
	if (!arrives || !answer_arrives)
		return 0;
	return NEXT(rdma_connect, id, param);
}

static int init_qp_attr(struct rule *rule, struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	int result = NEXT(rdma_init_qp_attr, id, attr, mask);
	if (result == 0 && has_face(id->verbs) && (*mask & IBV_QP_AV)) {
		const struct ibv_sa_path_rec *path = &identifier_of(id)->path;
		attr->ah_attr = route_of(path);
		attr->path_mtu = path->mtu;
	}
	return result;
}

static int get_cm_event(struct rule *rule, struct rdma_event_channel *channel, struct rdma_cm_event **result)
{
	if (NEXT(rdma_get_cm_event, channel, result) != 0)
		return -1;
	struct rdma_cm_event *event = *result;
	struct rdma_cm_id *id = event->id;
	if (!has_face(id->verbs))
		return 0;
	const struct subnet_port *peer;
	struct identifier *state;
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		if (!show_gids(id)) { // nothing would answer IPoIB's ARP
			event->event = RDMA_CM_EVENT_ADDR_ERROR;
			event->status = -ETIMEDOUT;
		}
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		state = identifier_of(id);
		id->route.path_rec[0] = state->path;
		if (state->route_error) {
			event->event = RDMA_CM_EVENT_ROUTE_ERROR;
			event->status = -state->route_error;
		}
		break;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		clear(id);
		peer = show_gids(id);
		if (peer && id->route.num_paths > 0) {
			id->route.path_rec[0] = path_of_request(id->route.path_rec, peer);
			identifier_of(id)->path = id->route.path_rec[0];
		}
		break;
	case RDMA_CM_EVENT_ESTABLISHED:
		if (id->qp_type == IBV_QPT_UD) // as cma_sidr_rep_handler does
			event->param.ud.ah_attr = route_of(&identifier_of(id)->path);
		break;
	default:
		break;
	}
	return 0;
}

FACE_RULE(ib_connection_manager, .source = "cma_query_ib_route and ib_init_ah_attr_from_path",
          .rdma_create_id = create_id, .rdma_bind_addr = bind_addr, .rdma_set_option = set_option,
          .rdma_resolve_route = resolve_route, .rdma_connect = connect_id, .rdma_init_qp_attr = init_qp_attr,
          .rdma_get_cm_event = get_cm_event)
