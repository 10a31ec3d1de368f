// The InfiniBand face of ports, queue pairs, address handles and completions.
#include "infiniband.h"

#include <arpa/inet.h>
#include <netinet/ip.h>
#include <stdio.h>

#define OMNI_PATH_LARGEST_MTU 7

static int query_port(struct rule *rule, struct ibv_context *context, uint8_t number, void *result)
{
	int error = NEXT(ibv_query_port, context, number, result);
	if (error || !has_face(context))
		return error;
	struct ibv_port_attr *attr = result;
	attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
	attr->lid = OWN_PORT->lid;
	attr->lmc = LMC;
	// ibsim's links have 2048. hfi1_query_port never reports more than 4096.
	attr->active_mtu = is_omni_path() ? IBV_MTU_4096 : IBV_MTU_2048;
	attr->flags = port_requires_grh() ? IBV_QPF_GRH_REQUIRED : 0;
	return 0;
}

// log_route appends a line to the file that Subnet.Routes reads.
static void log_route(const char *kind, const struct ibv_ah_attr *attr, int mtu)
{
	char gid[INET6_ADDRSTRLEN] = "";
	if (attr->is_global)
		inet_ntop(AF_INET6, &attr->grh.dgid, gid, sizeof gid);
	FILE *log = fopen(getenv("LAB_IB_LOG"), "ae");
	if (!log)
		return;
	fprintf(log, "{\"Kind\":\"%s\",\"SourceLID\":%d,\"DestinationLID\":%d,\"ServiceLevel\":%d,", kind,
	        OWN_PORT->lid + attr->src_path_bits, attr->dlid, attr->sl);
	fprintf(log, "\"MTU\":%d,\"Rate\":%d,\"GID\":\"%s\"}\n", mtu, attr->static_rate, gid);
	fclose(log);
}

// own_gid_index returns where rxe has this port's IPv4 address, or -1.
static int own_gid_index(struct ibv_context *context)
{
	struct ibv_gid_entry entries[64];
	ssize_t n = ibv_query_gid_table(context, entries, LENGTH(entries), 0);
	for (ssize_t i = 0; i < n; i++)
		if (memcmp(&entries[i].gid, &OWN_PORT->ipv4, sizeof entries[i].gid) == 0)
			return entries[i].gid_index;
	return -1;
}

// as_roce returns the attributes with which rxe takes packets where attr would.
static struct ibv_ah_attr as_roce(struct ibv_context *context, const struct ibv_ah_attr *attr)
{
	const struct subnet_port *to = receiver_of(attr);
	struct ibv_ah_attr roce = {.is_global = 1, .port_num = 1};
	roce.grh.dgid = to ? to->ipv4 : gid_of_address((struct sockaddr *)&subnet.relay);
	roce.grh.sgid_index = own_gid_index(context);
	roce.grh.traffic_class = pack_route(attr);
	roce.grh.hop_limit = 64;
	return roce;
}

static int modify_qp(struct rule *rule, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	if (!has_face(qp->context) || !(mask & IBV_QP_AV))
		return NEXT(ibv_modify_qp, qp, attr, mask);
	// mlx5_ib_modify_qp and hfi1's get_pmtu_from_attr know no other MTUs.
	int largest = is_omni_path() ? OMNI_PATH_LARGEST_MTU : IBV_MTU_4096;
	if (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > largest || is_refused(&attr->ah_attr))
		return EINVAL;
	log_route("queue pair", &attr->ah_attr, attr->path_mtu);
	struct ibv_qp_attr roce = *attr;
	roce.ah_attr = as_roce(qp->context, &attr->ah_attr);
	roce.path_mtu = MIN(attr->path_mtu, IBV_MTU_4096);
	return NEXT(ibv_modify_qp, qp, &roce, mask);
}

static struct ibv_ah *create_ah(struct rule *rule, struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	if (!has_face(pd->context))
		return NEXT(ibv_create_ah, pd, attr);
	if (is_refused(attr))
		return refuse(EINVAL);
	log_route("handle", attr, 0);
	struct ibv_ah_attr roce = as_roce(pd->context, attr);
	return NEXT(ibv_create_ah, pd, &roce);
}

// A datagram_qp remembers the buffers of posted receives, which complete in order.
struct datagram_qp {
	struct ibv_qp *qp;
	struct datagram_qp *next;
	unsigned posted, completed;
	struct ibv_grh *headers[4096];
};

static struct datagram_qp *datagram_qps;
static pthread_mutex_t datagram_qps_lock = PTHREAD_MUTEX_INITIALIZER;

static struct ibv_qp *create_qp(struct rule *rule, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp *qp = NEXT(ibv_create_qp, pd, attr);
	if (!qp || qp->qp_type != IBV_QPT_UD || !has_face(pd->context))
		return qp;
	struct datagram_qp *d = calloc(1, sizeof *d);
	d->qp = qp;
	pthread_mutex_lock(&datagram_qps_lock);
	d->next = datagram_qps;
	datagram_qps = d;
	pthread_mutex_unlock(&datagram_qps_lock);
	return qp;
}

static int destroy_qp(struct rule *rule, struct ibv_qp *qp)
{
	pthread_mutex_lock(&datagram_qps_lock);
	for (struct datagram_qp **link = &datagram_qps; *link; link = &(*link)->next) {
		struct datagram_qp *d = *link;
		if (d->qp == qp) {
			*link = d->next;
			free(d);
			break;
		}
	}
	pthread_mutex_unlock(&datagram_qps_lock);
	return NEXT(ibv_destroy_qp, qp);
}

static int post_recv(struct rule *rule, struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
	if (qp->qp_type != IBV_QPT_UD)
		return NEXT(ibv_post_recv, qp, chain, bad);
	pthread_mutex_lock(&datagram_qps_lock);
	int error = NEXT(ibv_post_recv, qp, chain, bad);
	for (struct datagram_qp *d = datagram_qps; d; d = d->next)
		for (struct ibv_recv_wr *wr = chain; d->qp == qp && wr && !(error && wr == *bad); wr = wr->next)
			d->headers[d->posted++ % LENGTH(d->headers)] = (struct ibv_grh *)wr->sg_list[0].addr;
	pthread_mutex_unlock(&datagram_qps_lock);
	return error;
}

// translate_datagram turns the IP header at the end of header into InfiniBand's account
// of the sender.
static void translate_datagram(struct ibv_wc *wc, struct ibv_grh *header)
{
	struct iphdr ip;
	memcpy(&ip, (char *)(header + 1) - sizeof ip, sizeof ip);
	struct sockaddr_in source = {.sin_family = AF_INET, .sin_addr.s_addr = ip.saddr};
	union ibv_gid address = gid_of_address((struct sockaddr *)&source);
	const struct subnet_port *from = port_at_address(&address);
	if (!from) {
		wc->status = IBV_WC_GENERAL_ERR;
		return;
	}
	struct packed_route route = unpack_route(ip.tos);
	wc->slid = from->lid + route.source_bits;
	wc->dlid_path_bits = route.dest_bits;
	wc->sl = route.sl;
	if (!route.has_grh) {
		wc->wc_flags &= ~IBV_WC_GRH;
		memset(header, 0xa5, sizeof *header); // an adapter leaves these bytes undefined
		return;
	}
	*header = (struct ibv_grh){
		.version_tclass_flow = htonl(6 << 28),
		.next_hdr = 0x1b,
		.hop_limit = 1,
		.sgid = from->gid,
		.dgid = OWN_PORT->gid,
	};
}

static int poll_cq(struct rule *rule, struct ibv_cq *cq, int max, struct ibv_wc *wcs)
{
	int n = NEXT(ibv_poll_cq, cq, max, wcs);
	pthread_mutex_lock(&datagram_qps_lock);
	for (struct datagram_qp *d = datagram_qps; d; d = d->next) {
		// The back end gives each datagram queue pair a queue for its receives alone.
		for (int i = 0; d->qp->recv_cq == cq && i < n; i++) {
			struct ibv_grh *header = d->headers[d->completed++ % LENGTH(d->headers)];
			if (wcs[i].status == IBV_WC_SUCCESS)
				translate_datagram(&wcs[i], header);
		}
	}
	pthread_mutex_unlock(&datagram_qps_lock);
	return n;
}

FACE_RULE(ib_verbs, .source = "rdma_check_ah_attr and mlx5_create_ah", .ibv_query_port = query_port,
          .ibv_modify_qp = modify_qp, .ibv_create_ah = create_ah, .ibv_create_qp = create_qp,
          .ibv_destroy_qp = destroy_qp, .ibv_post_recv = post_recv, .ibv_poll_cq = poll_cq)
