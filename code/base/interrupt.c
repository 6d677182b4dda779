#include "base/interrupt.h"

#include "base/clock.h"
#include "base/size.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/resource.h>

// These repeat by themselves, or come beside a SIGTERM, so none of them is ever a second request.
static const int NOTICES[] = {SIGHUP, SIGXCPU, SIGUSR1, SIGUSR2, SIGALRM, SIGPWR};

// `timeout` and some schedulers signal a process and then its group, which is one request.
static const double ECHO_SECONDS = 0.05;

enum { MOST_SPARED_CPU_SECONDS = 600 };

static atomic_int received;
static _Atomic double requested_at; // 0 before the first SIGINT or SIGTERM

static void note(int number) {
    int none = 0;
    atomic_compare_exchange_strong(&received, &none, number);
}

static void note_request(int number) {
    const double now = clock_seconds();
    note(number);
    if (atomic_load(&requested_at) == 0) {
        atomic_store(&requested_at, now);
    } else if (now - atomic_load(&requested_at) > ECHO_SECONDS) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

static void handle(int number, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, NULL);
}

static bool is_handled_by(int number, void (*handler)(int)) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == handler;
}

// `ulimit -t` makes the soft limit the hard one, at which SIGKILL comes without a SIGXCPU. A tenth
// of the time is then kept for saving.
static void ask_for_notice_of_cpu_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_CPU, &limit) == 0 && limit.rlim_max != RLIM_INFINITY &&
        limit.rlim_cur == limit.rlim_max && limit.rlim_max > 1) {
        const rlim_t tenth = (limit.rlim_max + 9) / 10;
        limit.rlim_cur -= tenth < MOST_SPARED_CPU_SECONDS ? tenth : MOST_SPARED_CPU_SECONDS;
        setrlimit(RLIMIT_CPU, &limit);
    }
}

// A shell ignores SIGINT in all that a script starts with `&`, which says nothing of the user's
// wish.
void interrupt_catch(void) {
    handle(SIGINT, note_request);
    handle(SIGTERM, note_request);
    for (int i = 0; i < COUNT_OF(NOTICES); i++) {
        if (is_handled_by(NOTICES[i], SIG_DFL)) {
            handle(NOTICES[i], note);
        }
    }
    if (is_handled_by(SIGXCPU, note)) {
        ask_for_notice_of_cpu_limit();
    }
}

int interrupt_signal(void) {
    return atomic_load(&received);
}
