// Adds to the mock driver what a training step calls, and stands in for NCCL too. No kernel runs.
// What bears on the order of the work is written to a file that has the rank's number for its name.
#include "../install/driver.c"

__attribute__((constructor)) static void redirect(void) {
    if (!freopen(setting("OMPI_COMM_WORLD_RANK", "launcher"), "w", stdout)) abort();
}

#define SUCCEEDS(name) \
    int name(void) { return 0; }
#define TELLS(name, word) \
    int name(void) { return puts(word) < 0; }

SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuOccupancyMaxActiveBlocksPerMultiprocessor)
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemcpyHtoDAsync_v2)
SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuLaunchKernel)
TELLS(cuStreamBeginCapture_v2, "capture")
TELLS(cuStreamEndCapture, "end")
TELLS(cuStreamSynchronize, "synchronize")
TELLS(cuGraphLaunch, "replay")
TELLS(ncclGroupStart, "(")
TELLS(ncclGroupEnd, ")")

int cuMemHostAlloc(void **out, size_t bytes) { return (*out = malloc(bytes)) == NULL; }

int cuStreamQuery(void) { return 600; }  // not ready
int cuGetExportTable(void) { return 1; } // NVRTC asks a driver for its cache

static int make_handle(uintptr_t *out) {
    *out = 256;
    return 0;
}

int cuMemAlloc_v2(uintptr_t *out) { return make_handle(out); }
int cuModuleLoadData(uintptr_t *out) { return make_handle(out); }
int cuGraphInstantiateWithFlags(uintptr_t *out) { return make_handle(out); }
int cuStreamWaitEvent(uintptr_t stream) { return printf("wait@%d\n", (int)stream) < 0; }

int cuMemcpyDtoHAsync_v2(void *to, uintptr_t from, size_t bytes) {
    memset(to, 0, bytes);
    return 0;
}

typedef struct {
    char bytes[128];
} invitation;

int ncclGetUniqueId(invitation *out) { return snprintf(out->bytes, sizeof *out, "hello") < 0; }

int ncclCommInitRank(uintptr_t *out, int count, invitation id, int rank) {
    printf("%s %d/%d registers=%s\n", id.bytes, rank, count, setting("NCCL_GRAPH_REGISTER", "1"));
    return make_handle(out);
}

const char *ncclGetErrorString(int result) { return "a mock failure"; }

int ncclCommGetAsyncError(void *communicator, int *out) {
    return answer(out, atoi(setting("MOCK_NCCL", "0")));
}

int ncclAllReduce(const void *own, void *sum, size_t count, int type, int op, void *communicator,
                  uintptr_t stream) {
    return printf("sum:%zu:%d@%d\n", count, type, (int)stream) < 0;
}
