// A chart's axis: its limits, and round numbers to mark it with.
#pragma once

#include <stdbool.h>

enum { MOST_TICKS = 12 };

typedef enum {
    AXIS_FITTED,    // around the values; logarithmic if they span well over a power of ten
    AXIS_FROM_ZERO, // of an amount
    AXIS_ELAPSED,   // from zero to just past the last value, which need not be a tick
    AXIS_COUNTED,   // the same, with ticks at whole numbers
} AxisKind;

typedef struct {
    double value;
    char label[32];
} Tick;

typedef struct {
    double low, high;
    bool logarithmic;
    Tick ticks[MOST_TICKS];
    int tick_count;
} Axis;

// An axis that covers `low` to `high`, which may be equal. If `low` is the greater, there are no
// values. Their magnitudes must be under 1e100.
Axis axis_make(AxisKind kind, double low, double high);

// 0 at the low limit, and 1 at the high one.
double axis_place(const Axis *axis, double value);
