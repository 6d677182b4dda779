#include "base/interrupt.h"

#include "base/clock.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

// `timeout` and some schedulers signal a process and then its group, which is one request.
static const double ECHO_SECONDS = 0.05;

static atomic_int received;
static _Atomic double received_at;

static void note(int number) {
    const double now = clock_seconds();
    if (atomic_load(&received) == 0) {
        atomic_store(&received_at, now);
        atomic_store(&received, number);
    } else if (now - atomic_load(&received_at) > ECHO_SECONDS) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

void interrupt_catch(void) {
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

int interrupt_signal(void) {
    return atomic_load(&received);
}
