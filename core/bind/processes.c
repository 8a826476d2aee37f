// Starting, watching and signalling processes, for the launcher of a job's ranks.
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bind/bind.h"

// The child is out of the terminal's reach, and is told to end if this process dies.
static int spawn(lua_State *L) {
    int count = lua_gettop(L);
    luaL_checkstring(L, 1);
    const char **words = lua_newuserdatauv(L, ((size_t)count + 1) * sizeof *words, 0);
    for (int i = 0; i < count; i++) words[i] = luaL_checkstring(L, i + 1);
    words[count] = NULL;
    pid_t child = fork();
    if (child < 0) return luaL_fileresult(L, false, NULL);
    if (child == 0) {
        setsid();
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        execvp(words[0], (char *const *)words);
        _exit(127);
    }
    lua_pushinteger(L, child);
    return 1;
}

// Lower numbers would mean init, or groups of processes.
static pid_t check_process(lua_State *L, int index) {
    lua_Integer process = luaL_checkinteger(L, index);
    luaL_argcheck(L, process > 1 && process <= INT_MAX, index, "must be one process");
    return (pid_t)process;
}

// Gives the status as a shell does, or nothing if the child is still there.
static int child_status(lua_State *L) {
    int status;
    pid_t ended = waitpid(check_process(L, 1), &status, WNOHANG);
    if (ended < 0) luaL_error(L, "there is no such child: %s", strerror(errno));
    if (ended == 0) return 0;
    lua_pushinteger(L, WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
    return 1;
}

static int send_signal(lua_State *L) {
    lua_Integer number = luaL_checkinteger(L, 2);
    luaL_argcheck(L, number >= 0 && number < NSIG, 2, "there is no such signal");
    kill(check_process(L, 1), (int)number);
    return 0;
}

static int sleep_for(lua_State *L) {
    lua_Number seconds = luaL_checknumber(L, 1);
    luaL_argcheck(L, seconds >= 0 && seconds <= 60, 1, "must be from 0 to 60");
    usleep((useconds_t)(seconds * 1e6));
    return 0;
}

void bind_open_processes(lua_State *L) {
    static const luaL_Reg functions[] = {{"spawn", spawn},
                                         {"child_status", child_status},
                                         {"send_signal", send_signal},
                                         {"sleep", sleep_for},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
