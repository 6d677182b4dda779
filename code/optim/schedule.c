#include "optim/schedule.h"

#include <math.h>

// `progress` runs from 0 to 1.
static double decay(const Schedule *schedule, double progress) {
    const double last = schedule->final_fraction;
    switch (schedule->shape) {
    case SCHEDULE_TAIL: return 1 - progress < schedule->tail ? (1 - progress) / schedule->tail : 1;
    case SCHEDULE_COSINE: return last + (1 - last) * (1 + cos(M_PI * progress)) / 2;
    default: return 1;
    }
}

double schedule_rate(const Schedule *schedule, int64_t step, double progress) {
    const double warm = step < schedule->warmup ? (double)(step + 1) / (double)schedule->warmup : 1;
    return schedule->lr * warm * decay(schedule, progress);
}
