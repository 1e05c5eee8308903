/* The calls of NCCL that a weight transfer makes, for two ranks and host memory, over a local socket.
 *
 * Where NCCL's behaviour is undefined, it fails: the two ranks must agree on each broadcast's size.
 * Like NCCL, it waits for ever for a peer that has gone.
 */
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct { char name[128]; } Id;
static const size_t BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
static const char *cause = "";

static int fail(const char *why) { cause = why; return 5; }

static void move(long link, void *data, size_t size, int sends) {
    for (size_t done = 0; done < size;) {
        char *rest = (char *)data + done;
        ssize_t count = sends ? send(link, rest, size - done, MSG_NOSIGNAL) : recv(link, rest, size - done, 0);
        if (count > 0) done += count; else sleep(1);
    }
}

int ncclGetVersion(int *version) { *version = 22907; return 0; }
const char *ncclGetErrorString(int code) { return cause; }
const char *ncclGetLastError(void *communicator) { return cause; }

int ncclGetUniqueId(Id *id) {
    static int count;
    memset(id, 0, sizeof *id);
    sprintf(id->name, "host-nccl-%d-%d", getpid(), count++);
    return 0;
}

/* A communicator is its socket, doubled, plus its rank. */
int ncclCommInitRank(long *communicator, int ranks, Id id, int rank) {
    if (ranks != 2) return fail("It takes two ranks.");
    struct sockaddr_un address = {AF_UNIX};
    memcpy(address.sun_path + 1, id.name, 64);
    int link = socket(AF_UNIX, SOCK_STREAM, 0);
    if (rank == 0) {
        int listener = link;
        if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1)) return fail("No socket.");
        link = accept(listener, NULL, NULL);
        close(listener);
    } else {
        while (connect(link, (void *)&address, sizeof address)) usleep(10000);
    }
    *communicator = 2L * link + rank;
    return 0;
}

int ncclAllReduce(float *given, float *sum, size_t count, int type, int op, long communicator, void *stream) {
    if (count != 1 || type != 7 || op != 0) return fail("It sums one float32.");
    float other;
    move(communicator / 2, given, 4, 1);
    move(communicator / 2, &other, 4, 0);
    *sum = *given + other;
    return 0;
}

int ncclBroadcast(void *given, void *taken, size_t count, int type, int root, long communicator, void *stream) {
    size_t size = count * BYTES[type], announced = size;
    int sends = communicator % 2 == root;
    move(communicator / 2, &announced, sizeof announced, sends);
    if (announced != size) return fail("The ranks disagree on the size.");
    move(communicator / 2, sends ? given : taken, size, sends);
    return 0;
}

int ncclCommAbort(long communicator) { return close(communicator / 2); }
