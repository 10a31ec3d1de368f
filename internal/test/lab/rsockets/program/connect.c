// Opens and closes rsockets with their default settings, for each line of its input.
//
//   listen ADDRESS PORT COUNT         prints "listening"; at the next line, closes COUNT
//                                     connections that have come, and prints "finished"
//   dial ADDRESS PORT COUNT THREADS   opens COUNT connections from THREADS threads, closes
//                                     them, and prints "opened in NANOSECONDS"
#include <arpa/inet.h>
#include <err.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MAX_COUNT = 1024 };

static struct sockaddr_in address;
static int sockets[MAX_COUNT];
static long long opened_at[MAX_COUNT];
static int count, threads;
static pthread_barrier_t start, opened;

static int check(int result, const char *call)
{
	if (result < 0)
		err(1, "%s", call);
	return result;
}

static long long nanoseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// A thread of librdmacm's answers the requests, without waiting for raccept. So the connections
// are taken only after the dialer's time has ended, which can only favour rsockets. Earlier,
// raccept would hang in rdma-core 44 once it had returned several, and rrecv would send data so
// soon after the handshake that siw failed it.
static void listen_and_close(void)
{
	int listener = check(rsocket(AF_INET, SOCK_STREAM, 0), "rsocket");
	check(rbind(listener, (struct sockaddr *)&address, sizeof address), "rbind");
	check(rlisten(listener, MAX_COUNT), "rlisten");
	puts("listening");
	if (getchar() != '\n')
		errx(2, "an empty line must follow listen");
	for (int i = 0; i < count; i++) {
		int accepted = check(raccept(listener, NULL, NULL), "raccept");
		char byte;
		rrecv(accepted, &byte, 1, 0);
		rclose(accepted);
	}
	rclose(listener);
	puts("finished");
}

static void *dial_share(void *first)
{
	pthread_barrier_wait(&start);
	for (int i = (int *)first - sockets; i < count; i += threads) {
		sockets[i] = check(rsocket(AF_INET, SOCK_STREAM, 0), "rsocket");
		check(rconnect(sockets[i], (struct sockaddr *)&address, sizeof address), "rconnect");
		opened_at[i] = nanoseconds();
	}
	pthread_barrier_wait(&opened);
	return NULL;
}

// The time leaves out the starting and ending of threads.
static void dial_all(void)
{
	pthread_t ids[MAX_COUNT];
	pthread_barrier_init(&start, NULL, threads + 1);
	pthread_barrier_init(&opened, NULL, threads + 1);
	for (int i = 0; i < threads; i++)
		if (pthread_create(&ids[i], NULL, dial_share, &sockets[i]))
			errx(1, "cannot start a thread");

	long long began = nanoseconds();
	pthread_barrier_wait(&start);
	pthread_barrier_wait(&opened);
	long long ended = began;
	for (int i = 0; i < count; i++)
		if (opened_at[i] > ended)
			ended = opened_at[i];

	for (int i = 0; i < threads; i++)
		pthread_join(ids[i], NULL);
	pthread_barrier_destroy(&start);
	pthread_barrier_destroy(&opened);
	for (int i = 0; i < count; i++)
		rclose(sockets[i]);
	printf("opened in %lld\n", ended - began);
}

// siw's library refuses a queue at one offset, which a few dozen connections reach. One large
// queue covers that offset, as in rdmaconn's back end.
static void pad_queues(void)
{
	struct ibv_context **contexts = rdma_get_devices(NULL);
	for (; contexts && *contexts; contexts++)
		if ((*contexts)->device->transport_type == IBV_TRANSPORT_IWARP)
			ibv_create_cq(*contexts, 1 << 15, NULL, NULL, 0);
}

int main(void)
{
	pad_queues();
	setlinebuf(stdout);
	char line[128], verb[16], host[16];
	while (fgets(line, sizeof line, stdin)) {
		unsigned short port;
		threads = 1;
		int fields = sscanf(line, "%15s %15s %hu %d %d", verb, host, &port, &count, &threads);
		if (fields < 4 || !inet_aton(host, &address.sin_addr) || count > MAX_COUNT || threads < 1 || threads > count)
			errx(2, "bad line: %s", line);
		address.sin_family = AF_INET;
		address.sin_port = htons(port);
		if (strcmp(verb, "listen") == 0)
			listen_and_close();
		else
			dial_all();
	}
	return 0;
}
