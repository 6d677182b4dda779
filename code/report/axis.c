#include "report/axis.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_INTERVALS = 7 };

static const double LOGARITHMIC_RATIO = 20;
static const double TINY = 1e-100;
static const double SLACK = 1e-9; // of an interval, so that rounding loses no tick

// As in 2.5×10⁻⁴.
static void label_scientific(Tick *tick) {
    static const char *const RAISED[] = {"⁰", "¹", "²", "³", "⁴", "⁵", "⁶", "⁷", "⁸", "⁹"};
    char digits[24];
    snprintf(digits, sizeof digits, "%.4e", tick->value);
    char *exponent = strchr(digits, 'e');
    *exponent++ = '\0';
    const double factor = strtod(digits, NULL);
    const long power = labs(strtol(exponent, NULL, 10));
    char start[16] = "";
    if (factor != 1) {
        snprintf(start, sizeof start, "%.5g×", factor);
    }
    snprintf(tick->label, sizeof tick->label, "%s10%s%s%s%s", start, *exponent == '-' ? "⁻" : "",
             power >= 100 ? RAISED[power / 100] : "", power >= 10 ? RAISED[power / 10 % 10] : "",
             RAISED[power % 10]);
}

// The unit suits `largest`, and the decimals are enough to show `interval`.
static void add_tick(Axis *axis, double value, double interval, double largest) {
    static const char *const SUFFIXES[] = {"", "k", "M", "B"};
    if (axis->tick_count == MOST_TICKS) {
        return;
    }
    Tick *tick = &axis->ticks[axis->tick_count++];
    *tick = (Tick){.value = value, .label = "0"};
    if (value == 0) {
        return;
    }
    if (largest >= 1e12 || largest < 1e-4) {
        label_scientific(tick);
        return;
    }
    const int thousands = largest >= 1e4 ? (int)(log10(largest) / 3 + SLACK) : 0;
    const double unit = pow(1000, thousands);
    const int decimals = (int)fmax(0, ceil(-log10(interval / unit) - SLACK));
    snprintf(tick->label, sizeof tick->label, "%.*f%s", decimals, value / unit,
             SUFFIXES[thousands > 3 ? 3 : thousands]);
}

// The least of 1, 2 or 5 times a power of ten that is at least `least`.
static double round_interval(double least) {
    const double power = pow(10, floor(log10(least)));
    const double factor = least / power - SLACK;
    if (factor <= 2) {
        return factor <= 1 ? power : 2 * power;
    }
    return factor <= 5 ? 5 * power : 10 * power;
}

static Axis linear_axis(AxisKind kind, double low, double high) {
    const double least = (high - low) / MOST_INTERVALS;
    const double interval = round_interval(kind == AXIS_COUNTED ? fmax(least, 1) : least);
    const bool ends_on_tick = kind == AXIS_FITTED || kind == AXIS_FROM_ZERO;
    const double margin = 0.02 * (high - low);
    const double first = floor(low / interval + SLACK);
    Axis axis = {.low = first * interval,
                 .high = ends_on_tick ? ceil(high / interval - SLACK) * interval : high + margin};
    for (int i = 0; first + i <= axis.high / interval + SLACK; i++) {
        add_tick(&axis, (first + i) * interval, interval, fmax(fabs(axis.low), fabs(axis.high)));
    }
    return axis;
}

static Axis logarithmic_axis(double low, double high) {
    static const double FACTORS[] = {1, 2, 5};
    const double margin = pow(high / low, 0.04);
    Axis axis = {.low = low / margin, .high = high * margin, .logarithmic = true};
    const double decades = log10(axis.high / axis.low);
    const int stride = (int)ceil(decades / MOST_INTERVALS);
    const bool plain = axis.low >= 1e-3 && axis.high < 1e10;
    for (int power = (int)floor(log10(axis.low) / stride) * stride; power <= log10(axis.high);
         power += stride) {
        for (int i = 0; i < (decades < 3 ? 3 : 1); i++) {
            const double value = FACTORS[i] * pow(10, power);
            if (value >= axis.low && value <= axis.high) {
                add_tick(&axis, value, value, plain ? value : INFINITY);
            }
        }
    }
    return axis;
}

Axis axis_make(AxisKind kind, double low, double high) {
    if (low > high) {
        low = high = 0;
    }
    if (kind != AXIS_FITTED) {
        low = fmin(low, 0);
    } else if (low > TINY && high > LOGARITHMIC_RATIO * low) {
        return logarithmic_axis(low, high);
    }
    const double size = fmax(fabs(low), fabs(high));
    if (size < TINY) {
        return linear_axis(kind, 0, 1);
    }
    const double room = high - low < 1e-4 * size ? 0.05 * size : 0;
    return linear_axis(kind, low - room, high + room);
}

double axis_place(const Axis *axis, double value) {
    if (axis->logarithmic) {
        return log(fmax(value, TINY) / axis->low) / log(axis->high / axis->low);
    }
    return (value - axis->low) / (axis->high - axis->low);
}
