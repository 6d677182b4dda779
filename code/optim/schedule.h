// The learning rate over a run.
#pragma once

#include <stdint.h>

typedef enum { SCHEDULE_CONSTANT, SCHEDULE_TAIL, SCHEDULE_COSINE } ScheduleShape;

typedef struct {
    double lr;             // the peak
    int64_t warmup;        // steps; 0 for none
    int shape;             // a ScheduleShape
    double tail;           // the part of the run over which `tail` falls to zero
    double final_fraction; // of the peak, where `cosine` ends
} Schedule;

// The rate for a step, counted from 0, that begins with a part `progress` of the run behind it.
double schedule_rate(const Schedule *schedule, int64_t step, double progress);
