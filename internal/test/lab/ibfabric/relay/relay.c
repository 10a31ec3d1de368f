// relay ADDRESS lets programs on another machine talk to the subnet administrator of a
// simulated subnet. It runs on a host of that subnet, prints the UDP port that it has
// bound on ADDRESS, and serves the clients of one machine. A message in either direction
// is a struct ib_user_mad followed by a management datagram (MAD).
#include <arpa/inet.h>
#include <err.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

// Each request carries its client's UDP port in these bytes of its transaction ID, as
// Linux puts an agent's number there. ibsim uses the two bytes before them.
#define CLIENT_OFFSET 10

static int sock, port, agent;
// client is the latest sender. Reports go to the port of the latest to subscribe.
static struct sockaddr_in client;
static in_port_t subscriber;

// A buffer has room for the longest header. ibsim's is shorter than the clients'.
typedef union {
	struct ib_user_mad header;
	uint8_t bytes[sizeof(struct ib_user_mad) + sizeof(struct umad_sa_packet)];
} buffer;

static void pass_to_subnet(void)
{
	buffer in, out = {};
	socklen_t size = sizeof client;
	ssize_t length = recvfrom(sock, &in, sizeof in, 0, (struct sockaddr *)&client, &size) - sizeof in.header;
	if (length < (ssize_t)sizeof(struct umad_hdr))
		return;
	uint8_t *mad = memcpy(umad_get_mad(&out), in.bytes + sizeof in.header, length);
	struct umad_hdr *header = (struct umad_hdr *)mad;
	if (!(header->method & UMAD_METHOD_RESP_MASK))
		memcpy(mad + CLIENT_OFFSET, &client.sin_port, sizeof client.sin_port);
	if (header->attr_id == htons(UMAD_ATTR_INFORM_INFO))
		subscriber = client.sin_port;
	umad_set_addr(&out, ntohs(in.header.addr.lid), 1, in.header.addr.sl, UMAD_QKEY);
	umad_send(port, agent, &out, length, 0, 0);
}

static void pass_to_client(void)
{
	buffer in, out = {};
	int length = sizeof(struct umad_sa_packet);
	if (umad_recv(port, &in, &length, 0) < 0 || umad_status(&in) != 0)
		return;
	out.header.addr.lid = in.header.addr.lid;
	uint8_t *mad = memcpy(out.bytes + sizeof out.header, umad_get_mad(&in), length);
	struct sockaddr_in to = client;
	to.sin_port = subscriber;
	if (((struct umad_hdr *)mad)->method & UMAD_METHOD_RESP_MASK)
		memcpy(&to.sin_port, mad + CLIENT_OFFSET, sizeof to.sin_port);
	sendto(sock, &out, sizeof out.header + length, 0, (struct sockaddr *)&to, sizeof to);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	socklen_t size = sizeof address;
	if (argc != 2 || inet_pton(AF_INET, argv[1], &address.sin_addr) != 1)
		errx(2, "usage: relay ADDRESS");
	sock = socket(AF_INET, SOCK_DGRAM, 0);
	if (bind(sock, (struct sockaddr *)&address, size) != 0 || getsockname(sock, (struct sockaddr *)&address, &size) != 0)
		err(1, "bind");
	long methods[16 / sizeof(long)] = {1 << UMAD_METHOD_REPORT};
	port = umad_open_port(NULL, 1);
	agent = umad_register(port, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, UMAD_RMPP_VERSION, methods);
	if (port < 0 || agent < 0)
		errx(1, "cannot open the simulated port");
	printf("relaying on port %d\n", ntohs(address.sin_port));
	fflush(stdout);

	for (;;) {
		struct pollfd fds[] = {{.fd = sock, .events = POLLIN}, {.fd = port, .events = POLLIN}};
		if (poll(fds, 2, -1) < 0)
			err(1, "poll");
		if (fds[0].revents)
			pass_to_subnet();
		if (fds[1].revents)
			pass_to_client();
	}
}
