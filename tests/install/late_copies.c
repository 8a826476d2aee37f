// A mock driver whose uploads read their source as late as CUDA allows: when the host waits for
// them. With MOCK_PIN=2 it refuses pinned memory.
#include "driver.c"

enum { MOST = 4096 };

static struct {
    void *to;
    const void *from;
    size_t bytes;
} queue[MOST];
static size_t queued, done, events[MOST];

static int copy_until(size_t end) {
    for (; done < end; done++) memcpy(queue[done].to, queue[done].from, queue[done].bytes);
    return 0;
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) {
    queue[queued].to = to;
    queue[queued].from = from;
    queue[queued].bytes = bytes;
    return ++queued == MOST;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) {
    copy_until(queued);
    return memcpy(to, from, bytes) == NULL;
}

int cuEventRecord(uintptr_t event) {
    events[event] = queued;
    return 0;
}

int cuEventSynchronize(uintptr_t event) { return copy_until(events[event]); }
int cuStreamSynchronize(void) { return copy_until(queued); }
int cuStreamQuery(void) { return 600; } // not ready
int cuMemAlloc_v2(void **out, size_t bytes) { return (*out = malloc(bytes)) == NULL; }
int cuMemFree_v2(void) { return 0; }

int cuMemHostAlloc(void **out, size_t bytes) {
    *out = malloc(bytes);
    return atoi(setting("MOCK_PIN", "0"));
}
