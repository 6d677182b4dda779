#include "cpu/pool.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/size.h"
#include "cpu/cores.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MOST_RUNS = 16, // more threads than this share their runs
    STACK_BYTES = 1 << 20,
    PAUSES = 32, // between two looks at the clock
};

// How long a thread waits awake. Waking it costs tens of microseconds. Once it sleeps, Linux can
// give its core to a thread that was preempted, but only to one that has waited half a millisecond.
static const double SPIN_SECONDS = 1e-3;

// How long a helper runs before it gives way: less than Linux's time slice on two cores or more.
static const double TURN_SECONDS = 1e-3;

// A word that threads wait on, in a cache line of its own.
typedef struct {
    _Alignas(64) _Atomic uint32_t value;
    _Atomic int sleepers;
} Signal;

typedef struct {
    Signal is_working; // set before it reads the loop, and cleared after its last task
    Pool *pool;
    pthread_t thread;
    double turn_end;
} Helper;

struct Pool {
    Signal round;             // odd while helpers may join the loop
    _Atomic int callers_core; // when it began the round
    struct {
        _Alignas(64) _Atomic int64_t taken; // indices, from the start of the run
    } runs[MOST_RUNS];
    const Loop *loop; // NULL tells the helpers to end
    int threads;
    int started;      // threads, the caller among them; 0 before the first shared loop
    Helper helpers[]; // by thread; the first is not used
};

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void signal_set(Signal *signal, uint32_t value) {
    signal->value = value;
    if (signal->sleepers > 0) {
        syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, MOST_THREADS);
    }
}

// Whether the value has become another than `old`, within a microsecond or two.
static bool signal_changes(const Signal *signal, uint32_t old) {
    for (int i = 0; i < PAUSES; i++) {
        if (signal->value != old) {
            return true;
        }
        pause_briefly();
    }
    return false;
}

static void signal_sleep(Signal *signal, uint32_t old) {
    signal->sleepers++;
    syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, old, NULL);
    signal->sleepers--;
}

// Returns false if a helper stopped at `turn_end`.
static bool take_tasks(Pool *pool, int thread, double turn_end) {
    const Loop loop = *pool->loop;
    const int runs = (int)min_i64(pool->threads, MOST_RUNS);
    for (int emptied = 0; emptied < runs; emptied++) {
        const int run = (thread * runs / pool->threads + emptied) % runs;
        const int64_t start = loop.count * run / runs;
        const int64_t end = loop.count * (run + 1) / runs;
        _Atomic int64_t *taken = &pool->runs[run].taken;
        // Looking first leaves an empty run's cache line shared.
        while (start + atomic_load_explicit(taken, memory_order_relaxed) < end) {
            const int64_t first =
                start + atomic_fetch_add_explicit(taken, loop.at_once, memory_order_relaxed);
            if (first < end) {
                loop.run(loop.context, thread, first, min_i64(first + loop.at_once, end));
            }
            if (thread > 0 && clock_seconds() > turn_end) {
                return false;
            }
        }
    }
    return true;
}

// A helper that is preempted in the middle of a task holds up the caller for a whole time slice. So
// it gives way of its own accord, between tasks, before its slice can end. Linux is as content to
// leave it on the caller's core as on another program's, and there it would add nothing.
static void give_way_if_due(Helper *helper) {
    const Pool *pool = helper->pool;
    if (clock_seconds() > helper->turn_end) {
        if (!cores_leave(atomic_load_explicit(&pool->callers_core, memory_order_relaxed))) {
            sched_yield();
        }
        helper->turn_end = clock_seconds() + TURN_SECONDS;
    }
}

// Returns an open round other than `done`.
static uint32_t await_round(Helper *helper, uint32_t done) {
    Signal *round = &helper->pool->round;
    for (double bedtime = clock_seconds() + SPIN_SECONDS;;) {
        give_way_if_due(helper);
        const uint32_t seen = round->value;
        if (seen % 2 != 0 && seen != done) {
            return seen;
        }
        if (!signal_changes(round, seen) && clock_seconds() > bedtime) {
            signal_sleep(round, seen);
            bedtime = clock_seconds() + SPIN_SECONDS;
        }
    }
}

static void await_helper(Helper *helper) {
    double bedtime = 0;
    while (!signal_changes(&helper->is_working, true)) {
        const double now = clock_seconds();
        bedtime = bedtime > 0 ? bedtime : now + SPIN_SECONDS;
        if (now > bedtime) {
            signal_sleep(&helper->is_working, true);
        } else {
            sched_yield(); // the helper may be waiting for this very core
        }
    }
}

// A helper says that it is working and then looks at the round; the caller ends the round and then
// looks at the helpers. All four are sequentially consistent, so either the caller waits for the
// helper or the helper leaves the loop alone.
static void *help(void *argument) {
    Helper *helper = argument;
    Pool *pool = helper->pool;
    const int thread = (int)(helper - pool->helpers);
    cores_bind(thread, pool->threads);
    for (uint32_t done = 0;;) {
        const uint32_t round = await_round(helper, done);
        helper->is_working.value = true;
        if (pool->round.value == round) {
            if (pool->loop == NULL) {
                return NULL;
            }
            done = take_tasks(pool, thread, helper->turn_end) ? round : done;
        }
        signal_set(&helper->is_working, false);
    }
}

static void start_helpers(Pool *pool) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        Helper *helper = &pool->helpers[pool->started];
        helper->pool = pool;
        if (pthread_create(&helper->thread, &attributes, help, helper) != 0) {
            break;
        }
    }
    pthread_attr_destroy(&attributes);
}

static void begin_round(Pool *pool, const Loop *loop) {
    pool->loop = loop;
    atomic_store_explicit(&pool->callers_core, sched_getcpu(), memory_order_relaxed);
    for (int run = 0; run < min_i64(pool->threads, MOST_RUNS); run++) {
        atomic_store_explicit(&pool->runs[run].taken, 0, memory_order_relaxed);
    }
    signal_set(&pool->round, pool->round.value + 1);
}

void pool_run(Pool *pool, const Loop *loop) {
    if (pool->threads == 1 || loop->count <= loop->at_once) {
        for (int64_t first = 0; first < loop->count; first += loop->at_once) {
            loop->run(loop->context, 0, first, min_i64(first + loop->at_once, loop->count));
        }
        return;
    }
    if (pool->started == 0) {
        start_helpers(pool);
    }
    begin_round(pool, loop);
    take_tasks(pool, 0, 0);
    pool->round.value++; // nothing that is worth waking a helper for
    for (int thread = 1; thread < pool->started; thread++) {
        await_helper(&pool->helpers[thread]);
    }
}

Status pool_create(int threads, Pool **pool) {
    const size_t bytes = sizeof(Pool) + (size_t)threads * sizeof(Helper);
    *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (*pool == NULL) {
        return FAILED("out of memory");
    }
    memset(*pool, 0, bytes);
    (*pool)->threads = threads;
    return STATUS_OK;
}

void pool_destroy(Pool *pool) {
    begin_round(pool, NULL);
    for (int thread = 1; thread < pool->started; thread++) {
        pthread_join(pool->helpers[thread].thread, NULL);
    }
    free(pool);
}
