#include "dist/collectives.h"

#include "base/clock.h"

#include <math.h>

// Sleeping adds at most a sixteenth to a wait, and at most a millisecond.
static const double EAGER_SECONDS = 50e-6;
static const double SLEEP_FRACTION = 1.0 / 16;
static const double LONGEST_SLEEP = 1e-3;

Status collectives_pause(const Collectives *all, double start) {
    const double waited = clock_seconds() - start;
    if (waited > all->timeout) {
        return FAILED("another rank has died or hangs: %s had no answer within "
                      "distributed.timeout = %g seconds",
                      all->engine, all->timeout);
    }
    if (waited > EAGER_SECONDS) {
        const double seconds = fmin(waited * SLEEP_FRACTION, LONGEST_SLEEP);
        nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
    }
    return STATUS_OK;
}
