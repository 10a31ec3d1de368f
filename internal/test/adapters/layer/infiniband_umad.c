// The InfiniBand face of libibumad. A port's descriptor is a UDP socket to the relay in
// internal/test/lab/ibfabric, on which the rest of the real library works as it is.
#include "infiniband.h"

#include <unistd.h>

#define SA_WELL_KNOWN_GUID 0x0200000000000002
#define OMNI_PATH_MTU_8192 6

int open_relay(void)
{
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (fd >= 0 && connect(fd, (struct sockaddr *)&subnet.relay, sizeof subnet.relay) != 0) {
		close(fd);
		return -1;
	}
	return fd;
}

// OpenSM knows neither virtual functions nor Omni-Path. A subnet manager that does asks
// for a GRH by a hop limit of 1, and gives the larger MTU where no policy limits it.
void amend_paths(struct umad_sa_packet *answer, int length)
{
	if (answer->mad_hdr.attr_id != htons(UMAD_SA_ATTR_PATH_REC))
		return;
	struct ibv_path_record record;
	for (uint8_t *at = answer->data; at + sizeof record <= (uint8_t *)answer + length; at += sizeof record) {
		memcpy(&record, at, sizeof record);
		if (record.dlid == 0)
			return;
		if (peers_require_grh())
			record.flowlabel_hoplimit |= htonl(1);
		if (is_omni_path() && (record.mtu & 0x3f) == IBV_MTU_2048)
			record.mtu += OMNI_PATH_MTU_8192 - IBV_MTU_2048;
		memcpy(at, &record, sizeof record);
	}
}

// libibumad returns -EIO for most failures, and leaves the cause in errno.
static int fail(int error)
{
	errno = error;
	return -EIO;
}

EXPORT int strict_umad_open_port(const char *device, int port)
{
	if (!subnet.device || strcmp(device, subnet.device) != 0 || port != 1)
		return -EINVAL;
	int fd = open_relay();
	return fd < 0 ? fail(errno) : fd;
}

EXPORT int strict_umad_register(int fd, int class, int version, uint8_t rmpp, long *methods) { return 0; }

// The real library learns these two in its umad_open_port.
EXPORT size_t strict_umad_size(void) { return sizeof(struct ib_user_mad_header); }

EXPORT int strict_umad_set_pkey(struct ib_user_mad_header *header, int index)
{
	header->addr.pkey_index = index;
	return 0;
}

// ib_umad_write makes an address handle of the header.
EXPORT int strict_umad_send(int fd, int agent, struct ib_user_mad_header *header, int length, int timeout, int retries)
{
	const ib_mad_addr_t *to = &header->addr;
	struct ibv_ah_attr route = {.port_num = 1, .is_global = to->grh_present, .grh.sgid_index = to->gid_index};
	if (is_refused(&route))
		return fail(EINVAL);
	bool is_for_sa = to->ib_gid.global.subnet_prefix == OWN_PORT->gid.global.subnet_prefix &&
	                 to->ib_gid.global.interface_id == htobe64(SA_WELL_KNOWN_GUID);
	if (to->pkey_index != 0 || (to->grh_present && !is_for_sa))
		return 0;
	return send(fd, header, sizeof *header + length, 0) < 0 ? fail(errno) : 0;
}

EXPORT int strict_umad_recv(int fd, struct ib_user_mad_header *header, int *length, int timeout)
{
	ssize_t n = recv(fd, header, sizeof *header + *length, 0);
	if (n < 0)
		return -errno;
	*length = n - sizeof *header;
	amend_paths((struct umad_sa_packet *)(header + 1), *length);
	return 0;
}
