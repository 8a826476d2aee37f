// Makes allocations fail on purpose, and counts those that are not freed. It is preloaded, and is a
// Lua module too. OpenMP and oneDNN are spared, since they end the process when memory is out.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <lauxlib.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

void *__libc_malloc(size_t bytes), *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t bytes), *__libc_memalign(size_t alignment, size_t bytes);
void __libc_free(void *block);

// Lua's blocks fail too, but are the collector's to free.
static const char *const LIBRARIES[] = {"liblua",  "libdnnlua.so", "libpng",
                                        "libjpeg", "liblmdb",      "libz."};
enum { LUA, LIBRARY_COUNT = sizeof LIBRARIES / sizeof *LIBRARIES, MOST_BLOCKS = 1 << 16 };

static struct { const char *start, *end; } code[LIBRARY_COUNT];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards what follows
static bool is_watching, stays_out;
static long made, failing;
static void *blocks[MOST_BLOCKS];
static int block_count;

static int library_of(const char *address) {
    for (int i = 0; i < LIBRARY_COUNT; i++)
        if (address >= code[i].start && address < code[i].end) return i;
    return -1;
}

static bool fails(const void *caller) {
    pthread_mutex_lock(&lock);
    bool counts = is_watching && library_of(caller) >= 0;
    bool result = counts && (++made == failing || (stays_out && made > failing));
    pthread_mutex_unlock(&lock);
    if (result) errno = ENOMEM;
    return result;
}

static void *remember(void *block, const void *caller) {
    pthread_mutex_lock(&lock);
    if (block && is_watching && library_of(caller) > LUA) blocks[block_count++] = block;
    if (block_count == MOST_BLOCKS) abort();
    pthread_mutex_unlock(&lock);
    return block;
}

static void *forget(void *block) {
    pthread_mutex_lock(&lock);
    for (int i = 0; i < block_count; i++)
        if (blocks[i] == block) blocks[i] = blocks[--block_count];
    pthread_mutex_unlock(&lock);
    return block;
}

#define CALLER __builtin_return_address(0)
#define ALLOCATE(call) (fails(CALLER) ? NULL : remember(call, CALLER))

void *malloc(size_t bytes) { return ALLOCATE(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t size) { return ALLOCATE(__libc_calloc(count, size)); }
void *realloc(void *block, size_t bytes) { return ALLOCATE(__libc_realloc(forget(block), bytes)); }
char *strdup(const char *text) { return ALLOCATE(strcpy(__libc_malloc(strlen(text) + 1), text)); }
void free(void *block) { __libc_free(forget(block)); }

int posix_memalign(void **out, size_t alignment, size_t bytes) {
    void *block = ALLOCATE(__libc_memalign(alignment, bytes));
    if (block) *out = block;
    return block ? 0 : ENOMEM;
}

static void watch(bool on, long number, bool stays) {
    pthread_mutex_lock(&lock);
    is_watching = on, failing = number, stays_out = stays;
    if (on) made = 0;
    pthread_mutex_unlock(&lock);
}

// attempt(n, stays_out, f, ...) calls f with its nth allocation failing, and perhaps all later
// ones. It returns whether f came that far.
static int attempt(lua_State *L) {
    long number = (long)luaL_checkinteger(L, 1);
    watch(true, number, lua_toboolean(L, 2));
    lua_pcall(L, lua_gettop(L) - 3, 0, 0);
    watch(false, 0, false);
    lua_pushboolean(L, made >= number);
    return 1;
}

// trim(device) frees the blocks that wait in its pool.
static int trim(lua_State *L) {
    void *core = dlopen("libdnnlua.so", RTLD_NOW | RTLD_NOLOAD);
    void (*trim_pool)(void *) = dlsym(core, "dnn_pool_trim");
    trim_pool(*(void **)lua_touserdata(L, 1));
    return 0;
}

// How many blocks of the attempts since the last count are not freed.
static int leaks(lua_State *L) {
    lua_pushinteger(L, block_count);
    block_count = 0;
    return 1;
}

static int find_code(struct dl_phdr_info *library, size_t size, void *unused) {
    for (int i = 0; i < LIBRARY_COUNT; i++) {
        for (int k = 0; strstr(library->dlpi_name, LIBRARIES[i]) && k < library->dlpi_phnum; k++) {
            const ElfW(Phdr) *segment = &library->dlpi_phdr[k];
            if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
            code[i].start = (const char *)library->dlpi_addr + segment->p_vaddr;
            code[i].end = code[i].start + segment->p_memsz;
        }
    }
    return 0;
}

int luaopen_faults(lua_State *L) {
    dl_iterate_phdr(find_code, NULL);
    luaL_newlib(
        L, ((luaL_Reg[]){{"attempt", attempt}, {"trim", trim}, {"leaks", leaks}, {NULL, NULL}}));
    return 1;
}
