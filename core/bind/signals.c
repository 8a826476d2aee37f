// Signals that ask a run to stop. While a catcher is open they are only noted, for Lua to act on
// between two steps.
#include <signal.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "bind/bind.h"

static const char CATCHER[] = "dnn.SignalCatcher";

// Launchers often deliver one Ctrl-C twice. A later one comes from a user who will not wait.
static const double INSIST_SECONDS = 1;

static struct {
    bool is_caught;
    atomic_bool is_pending;
    double noted_at;
    struct sigaction former;
} signals[NSIG];

static void note(int number) {
    double now = dnn_clock();
    if (!signals[number].is_pending) {
        signals[number].noted_at = now;
        signals[number].is_pending = true;
    } else if (number == SIGINT && now - signals[number].noted_at > INSIST_SECONDS) {
        sigaction(number, &signals[number].former, NULL);
        raise(number);
    }
}

// A signal that another catcher has stays that one's.
static bool take(int number) {
    if (signals[number].is_caught) return false;
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    signals[number].is_pending = false;
    return signals[number].is_caught = sigaction(number, &action, &signals[number].former) == 0;
}

static int catch_signals(lua_State *L) {
    int64_t numbers[NSIG];
    int count = bind_integers(L, 1, numbers, NSIG);
    bool *is_own = bind_new(L, CATCHER, NSIG * sizeof *is_own);
    for (int i = 0; i < count; i++) {
        luaL_argcheck(L, numbers[i] > 0 && numbers[i] < NSIG, 1, "there is no such signal");
        is_own[numbers[i]] |= take((int)numbers[i]);
    }
    return 1;
}

static int next_signal(lua_State *L) {
    const bool *is_own = luaL_checkudata(L, 1, CATCHER);
    for (int number = 1; number < NSIG; number++) {
        if (!is_own[number] || !atomic_exchange(&signals[number].is_pending, false)) continue;
        lua_pushinteger(L, number);
        return 1;
    }
    return 0;
}

static int release(lua_State *L) {
    bool *is_own = luaL_checkudata(L, 1, CATCHER);
    for (int number = 1; number < NSIG; number++) {
        if (!is_own[number]) continue;
        sigaction(number, &signals[number].former, NULL);
        is_own[number] = signals[number].is_caught = false;
    }
    return 0;
}

static int is_ignored(lua_State *L) {
    struct sigaction action;
    bool is_known = sigaction((int)luaL_checkinteger(L, 1), NULL, &action) == 0;
    lua_pushboolean(L, is_known && action.sa_handler == SIG_IGN);
    return 1;
}

void bind_open_signals(lua_State *L) {
    static const luaL_Reg methods[] = {{"next", next_signal},
                                       {"close", release},
                                       {"__close", release},
                                       {"__gc", release},
                                       {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"catch_signals", catch_signals}, {"is_ignored", is_ignored}, {NULL, NULL}};
    bind_class(L, CATCHER, methods);
    luaL_setfuncs(L, functions, 0);
}
