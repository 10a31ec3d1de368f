// relay ADDRESS lets programs on another machine talk to the subnet administrator of a
// simulated subnet. It runs on a host of that subnet, prints the UDP port that it has
// bound on ADDRESS, and serves any number of clients. A message in either direction
// is a struct ib_user_mad followed by a management datagram (MAD).
#include <arpa/inet.h>
#include <err.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static int sock, port, agent;

// Clients may choose the same transaction ID, so each request goes on with its index in
// requests as its ID. Reports go to the latest client to subscribe.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct request {
	struct sockaddr_in client;
	__be64 tid;
} requests[1 << 16];
static uint16_t last_request;
static struct sockaddr_in subscriber;

// A buffer has room for the longest header.
typedef union {
	struct ib_user_mad header;
	uint8_t bytes[sizeof(struct ib_user_mad) + sizeof(struct umad_sa_packet)];
} buffer;

static void pass_to_subnet(void)
{
	buffer in, out = {};
	struct sockaddr_in client;
	socklen_t size = sizeof client;
	ssize_t length = recvfrom(sock, &in, sizeof in, 0, (struct sockaddr *)&client, &size) - sizeof in.header;
	if (length < (ssize_t)sizeof(struct umad_hdr))
		return;
	struct umad_hdr *mad = memcpy(umad_get_mad(&out), in.bytes + sizeof in.header, length);
	pthread_mutex_lock(&lock);
	if (!(mad->method & UMAD_METHOD_RESP_MASK)) {
		requests[++last_request] = (struct request){client, mad->tid};
		mad->tid = htobe64(last_request);
	}
	if (mad->attr_id == htons(UMAD_ATTR_INFORM_INFO))
		subscriber = client;
	pthread_mutex_unlock(&lock);
	umad_set_addr(&out, ntohs(in.header.addr.lid), 1, in.header.addr.sl, UMAD_QKEY);
	umad_send(port, agent, &out, length, 0, 0);
}

static void pass_to_client(void)
{
	buffer in, out = {};
	int length = sizeof(struct umad_sa_packet);
	if (umad_recv(port, &in, &length, 1000) < 0 || umad_status(&in) != 0)
		return;
	out.header.addr.lid = in.header.addr.lid;
	struct umad_hdr *mad = memcpy(out.bytes + sizeof out.header, umad_get_mad(&in), length);
	pthread_mutex_lock(&lock);
	struct request request = {subscriber, mad->tid};
	if (mad->method & UMAD_METHOD_RESP_MASK)
		request = requests[(uint16_t)be64toh(mad->tid)];
	pthread_mutex_unlock(&lock);
	mad->tid = request.tid;
	sendto(sock, &out, sizeof out.header + length, 0, (struct sockaddr *)&request.client, sizeof request.client);
}

// ibsim's library cannot poll its port together with a socket, so each has a thread.
static void *serve_subnet(void *unused)
{
	for (;;)
		pass_to_client();
	return NULL;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	socklen_t size = sizeof address;
	if (argc != 2 || inet_pton(AF_INET, argv[1], &address.sin_addr) != 1)
		errx(2, "usage: relay ADDRESS");
	sock = socket(AF_INET, SOCK_DGRAM, 0);
	if (bind(sock, (struct sockaddr *)&address, size) != 0 ||
	    getsockname(sock, (struct sockaddr *)&address, &size) != 0)
		err(1, "bind");
	long methods[16 / sizeof(long)] = {1 << UMAD_METHOD_REPORT};
	port = umad_open_port(NULL, 1);
	agent = umad_register(port, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, UMAD_RMPP_VERSION, methods);
	if (port < 0 || agent < 0)
		errx(1, "cannot open the simulated port");
	printf("relaying on port %d\n", ntohs(address.sin_port));
	fflush(stdout);

	pthread_t thread;
	if (pthread_create(&thread, NULL, serve_subnet, NULL) != 0)
		errx(1, "cannot start a thread");
	for (;;)
		pass_to_subnet();
}
