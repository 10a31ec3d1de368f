// The InfiniBand face makes rxe look like a port of a subnet that OpenSM manages. It
// is on only in a process that has the options of a Subnet: see ../subnet.go.
//
// rxe carries everything as RoCE, between the IPv4 addresses of the two ports. What
// InfiniBand's headers would hold travels in fields that the face does not otherwise
// need: see pack_route.
#pragma once

#include "layer.h"

#include <infiniband/sa.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <netinet/in.h>

// The first LID of a port is a multiple of LIDS_PER_PORT. opensm.conf has an LMC of 2.
#define LMC 2
#define LIDS_PER_PORT (1 << LMC)

// A subnet_port is one guest's port.
struct subnet_port {
	// These are its IPoIB addresses, in the form of RoCE's GIDs.
	union ibv_gid ipv4, ipv6;
	union ibv_gid gid;
	uint16_t lid;
};

struct subnet {
	// device is the name of the device that has the face, or NULL if none has.
	const char *device;
	// ports[0] is this guest's.
	struct subnet_port ports[4];
	int n_ports;
	uint16_t manager_lid;
	// relay passes datagrams to the subnet administrator (SA). Its host has no
	// device, so that is also where packets go that a subnet would drop.
	struct sockaddr_in relay;
};
extern struct subnet subnet;
#define OWN_PORT (&subnet.ports[0])

// has_face reports whether context, which may be NULL, is the device with the face.
bool has_face(struct ibv_context *context);

// These say which of the face's variations are on.
bool port_requires_grh(void);
bool peers_require_grh(void);
bool is_omni_path(void);

union ibv_gid gid_of_address(const struct sockaddr *address);
// These return NULL if there is no such port.
const struct subnet_port *port_at_address(const union ibv_gid *address);
const struct subnet_port *port_at_lid(uint16_t lid);

// is_refused reports whether Linux refuses to make a handle or a route of attr.
bool is_refused(const struct ibv_ah_attr *attr);
// receiver_of returns the port that takes the packets of attr, or NULL if they are lost.
const struct subnet_port *receiver_of(const struct ibv_ah_attr *attr);

// A packed_route is what two ports that know each other's address need of a packet's
// headers. It fits in RoCE's traffic class, which leaves room for service levels up to 7.
struct packed_route {
	bool has_grh;
	uint8_t sl, source_bits, dest_bits;
};
uint8_t pack_route(const struct ibv_ah_attr *attr);
struct packed_route unpack_route(uint8_t traffic_class);

// This is struct ib_user_mad without the datagram that follows it.
struct ib_user_mad_header {
	uint32_t agent, status, timeout, retries, length;
	ib_mad_addr_t addr;
};

// open_relay returns a socket that is connected to the relay, or -1.
int open_relay(void);
// amend_paths changes the PathRecords in an answer of OpenSM's as the variations need.
void amend_paths(struct umad_sa_packet *answer, int length);

// FACE_RULE defines a rule that is on under every profile, if there is a subnet.
#define FACE_RULE(id, ...)                                     \
	RULE(id, .level = LEVEL_FACE, __VA_ARGS__)                 \
	__attribute__((constructor(250))) static void arm_##id(void) \
	{                                                          \
		if (subnet.device)                                     \
			rule_##id.adapters = ALWAYS;                       \
	}
