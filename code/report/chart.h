// A line chart as SVG, with no script, style sheet or font of its own.
#pragma once

#include "base/error.h"
#include "report/axis.h"

#include <stdint.h>
#include <stdio.h>

// Points in the order of x, which is finite. A y that is NaN is marked as a fault.
typedef struct {
    const char *name;
    char *legend; // what the legend calls its style; NULL for no entry
    int style;    // from 0; decides the colour, the marker and the dashes
    const double *x, *y;
    int64_t count, stride; // doubles from one point to the next
} Line;

typedef struct {
    const char *id; // unique within a page
    const char *title, *x_title, *y_title;
    AxisKind x_kind, y_kind;
    bool skips_start; // the y axis need not cover the first moments of a line
} ChartDesign;

// What a caption has to explain.
typedef struct {
    bool averaged; // a line had too many points: it shows their means, within a band of their range
    bool cropped;  // the start of a line is off the top
    bool faults;
} ChartNotes;

// Text takes the page's colour, or if `alone`, a grey that reads on both white and black.
Status chart_draw(FILE *out, const ChartDesign *design, const Line *lines, int64_t line_count,
                  bool alone, ChartNotes *notes);

// Whether this file is a chart that chart_draw drew alone.
bool chart_is_ours(const char *path);

// A small picture of a style, for a line of text.
void chart_draw_key(FILE *out, int style);
