// The subnet's ports, and the rules by which packets reach them.
#include "infiniband.h"

#include <arpa/inet.h>
#include <stdio.h>

struct subnet subnet;

// A virtual function's port takes only packets with a global route header (GRH), and
// says so in its flags. With the second rule alone, the process is a physical port
// that talks to virtual functions.
RULE(ib_port_requires_grh, .source = "get_core_cap_flags and rdma_check_ah_attr", .adapters = MLX5_VF)
RULE(ib_peers_require_grh, .source = "ib_init_ah_attr_from_path", .adapters = MLX5_VF)
// Omni-Path's fabric manager gives paths an MTU of 8192, which InfiniBand does not have.
RULE(ib_omni_path, .source = "hfi1's get_pmtu_from_attr", .adapters = HFI1)

bool port_requires_grh(void) { return rule_ib_port_requires_grh.on; }
bool peers_require_grh(void) { return rule_ib_peers_require_grh.on || port_requires_grh(); }
bool is_omni_path(void) { return rule_ib_omni_path.on; }

bool has_face(struct ibv_context *context) { return context && strcmp(context->device->name, subnet.device) == 0; }

union ibv_gid gid_of_address(const struct sockaddr *address)
{
	union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};
	if (address->sa_family == AF_INET)
		memcpy(&gid.raw[12], &((const struct sockaddr_in *)address)->sin_addr, 4);
	else
		memcpy(gid.raw, &((const struct sockaddr_in6 *)address)->sin6_addr, 16);
	return gid;
}

static bool same_gid(const union ibv_gid *a, const union ibv_gid *b) { return memcmp(a, b, sizeof *a) == 0; }

const struct subnet_port *port_at_address(const union ibv_gid *address)
{
	for (const struct subnet_port *port = subnet.ports; port < subnet.ports + subnet.n_ports; port++)
		if (same_gid(address, &port->ipv4) || same_gid(address, &port->ipv6))
			return port;
	return NULL;
}

const struct subnet_port *port_at_lid(uint16_t lid)
{
	for (const struct subnet_port *port = subnet.ports; port < subnet.ports + subnet.n_ports; port++)
		if (lid >= port->lid && lid < port->lid + LIDS_PER_PORT)
			return port;
	return NULL;
}

bool is_refused(const struct ibv_ah_attr *attr)
{
	if (attr->port_num != 1)
		return true;
	return attr->is_global ? attr->grh.sgid_index != 0 : port_requires_grh();
}

const struct subnet_port *receiver_of(const struct ibv_ah_attr *attr)
{
	const struct subnet_port *port = port_at_lid(attr->dlid);
	if (!port)
		return NULL;
	bool accepted = attr->is_global ? same_gid(&attr->grh.dgid, &port->gid) : !peers_require_grh();
	return accepted ? port : NULL;
}

uint8_t pack_route(const struct ibv_ah_attr *attr)
{
	uint8_t lid_bits = attr->src_path_bits % LIDS_PER_PORT << LMC | attr->dlid % LIDS_PER_PORT;
	return !!attr->is_global << 7 | (attr->sl & 7) << 2 * LMC | lid_bits;
}

struct packed_route unpack_route(uint8_t traffic_class)
{
	return (struct packed_route){
		.has_grh = traffic_class >> 7,
		.sl = (traffic_class >> 2 * LMC) & 7,
		.source_bits = (traffic_class >> LMC) % LIDS_PER_PORT,
		.dest_bits = traffic_class % LIDS_PER_PORT,
	};
}

// read_subnet reads the variables that Subnet.Options sets.
__attribute__((constructor(240))) static void read_subnet(void)
{
	subnet.device = getenv("LAB_IB_DEVICE");
	if (!subnet.device)
		return;
	char ipv4[48], ipv6[48], gid[48];
	uint16_t number;
	int length;
	const char *rest = getenv("LAB_IB_PORTS");
	while (subnet.n_ports < LENGTH(subnet.ports) &&
	       sscanf(rest, "%47s %47s %47s %hu%n", ipv4, ipv6, gid, &number, &length) == 4) {
		struct subnet_port *port = &subnet.ports[subnet.n_ports++];
		inet_pton(AF_INET6, ipv4, &port->ipv4);
		inet_pton(AF_INET6, ipv6, &port->ipv6);
		inet_pton(AF_INET6, gid, &port->gid);
		port->lid = number;
		rest += length;
	}
	subnet.manager_lid = atoi(getenv("LAB_IB_MANAGER"));
	sscanf(getenv("LAB_IB_RELAY"), "%47[^:]:%hu", ipv4, &number);
	subnet.relay = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(number)};
	inet_pton(AF_INET, ipv4, &subnet.relay.sin_addr);
}
