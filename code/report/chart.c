#include "report/chart.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "report/markup.h"

#include <math.h>

// In pixels, where the text is 12 high.
enum { WIDTH = 480, PLOT_HEIGHT = 230, RIGHT = WIDTH - 14, BELOW_PLOT = 42, ABOVE_PLOT = 12 };
enum { KEY_WIDTH = 24, LEGEND_ROW = 17, LEGEND_GAP = 14, LONGEST_LEGEND = 380 };

enum { MOST_BINS = 200, MOST_MARKED = 16 }; // points of a line: to draw, and to give markers
enum { SMALLEST_BIN = 4 };                  // points, where a line has too many to draw

static const double START = 0.05; // the part of a line that `skips_start` is about

// Okabe and Ito's colours, which the colour-blind can tell apart; grey stands in for black. Markers
// do the same in greyscale, and dashes begin when the colours run out.
static const char *const COLOURS[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                      "#e69f00", "#56b4e9", "#808080"};
static const char *const DASHES[] = {"none", "6 3", "1.5 3"};
static const char *const MARKERS[] = {
    "m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0z", "m-2.7-2.7h5.4v5.4h-5.4z", "m0-4l3.7 6.5h-7.4z",
    "m0-3.8l3.8 3.8-3.8 3.8-3.8-3.8z",    "m0 4l3.7-6.5h-7.4z",      "m4 0l-6.5 3.7v-7.4z",
};

// Neighbouring points of a line.
typedef struct {
    double x, y;      // means; y is NaN if all were
    double low, high; // of y
    bool fault;
} Bin;

typedef struct {
    const Line *line;
    Bin bins[MOST_BINS];
    int64_t count;
} Trace;

typedef struct {
    FILE *out;
    const ChartDesign *design;
    Trace *traces;
    int64_t trace_count;
    int64_t longest; // of the lines, in points
    Axis x, y;
    double left, top; // of the plot
} Chart;

static Bin bin_of(const Line *line, int64_t first, int64_t end) {
    Bin bin = {.low = INFINITY, .high = -INFINITY};
    double finite = 0;
    for (int64_t i = first; i < end; i++) {
        const double y = line->y[i * line->stride];
        bin.x += line->x[i * line->stride];
        bin.fault |= isnan(y) != 0;
        if (!isnan(y)) {
            finite++;
            bin.y += y;
            bin.low = fmin(bin.low, y);
            bin.high = fmax(bin.high, y);
        }
    }
    bin.x /= (double)(end - first);
    bin.y = finite > 0 ? bin.y / finite : NAN;
    return bin;
}

static void trace_line(const Line *line, Trace *trace, ChartNotes *notes) {
    trace->line = line;
    trace->count = line->count;
    if (line->count > MOST_BINS) {
        trace->count = min_i64(line->count / SMALLEST_BIN, MOST_BINS);
        notes->averaged = true;
    }
    for (int64_t i = 0; i < trace->count; i++) {
        trace->bins[i] =
            bin_of(line, i * line->count / trace->count, (i + 1) * line->count / trace->count);
        notes->faults |= trace->bins[i].fault;
    }
}

// A loss starts so high that the differences at its end would be lost.
static void fit_axes(Chart *chart, ChartNotes *notes) {
    double x_high = 0;
    double low = INFINITY;
    double high = -INFINITY;
    double highest = -INFINITY;
    for (const Trace *trace = chart->traces; trace < chart->traces + chart->trace_count; trace++) {
        const Line *line = trace->line;
        const double end = line->count > 0 ? line->x[(line->count - 1) * line->stride] : 0;
        double start_high = -INFINITY;
        double rest_high = -INFINITY;
        for (const Bin *bin = trace->bins; bin < trace->bins + trace->count; bin++) {
            double *part =
                chart->design->skips_start && bin->x < START * end ? &start_high : &rest_high;
            *part = fmax(*part, bin->high);
            low = fmin(low, bin->low);
            x_high = fmax(x_high, fmax(bin->x, end));
        }
        high = fmax(high, isfinite(rest_high) ? rest_high : start_high);
        highest = fmax(highest, start_high);
    }
    chart->x = axis_make(chart->design->x_kind, 0, x_high);
    chart->y = axis_make(chart->design->y_kind, low, high);
    notes->cropped = highest > chart->y.high;
}

// Far outside the plot all places look alike, and browsers draw huge coordinates badly.
static double bounded_place(const Axis *axis, double value) {
    return fmin(fmax(axis_place(axis, value), -20), 20);
}

static double x_pixel(const Chart *chart, double x) {
    return chart->left + (RIGHT - chart->left) * bounded_place(&chart->x, x);
}

static double y_pixel(const Chart *chart, double y) {
    return chart->top + PLOT_HEIGHT * (1 - bounded_place(&chart->y, y));
}

// There is no font to measure, so this errs on the wide side.
static double character_width(uint32_t code) {
    if (code >= 0x2e80) {
        return 12; // East Asian scripts, and emoji
    }
    if (code >= 0x80 || code == 0) {
        return 7.5;
    }
    if (strchr("MWmw@%", (int)code) != NULL) {
        return 11;
    }
    if (strchr("fijlrt .,:;/()-", (int)code) != NULL) {
        return 3.9;
    }
    return code >= 'A' && code <= 'Z' ? 8.7 : 6.9;
}

// The start of the string that is about `most` wide, or all of it.
static Text fit_text(const char *string, double most, double *width) {
    const Text text = text_of(string);
    size_t at = 0;
    for (*width = 0; at < text.size && *width < most;) {
        uint32_t code = 0;
        const size_t size = utf8_decode(text_slice(text, at, text.size), &code);
        *width += character_width(code);
        at += size > 0 ? size : 1;
    }
    return text_slice(text, 0, at);
}

static void open_style(FILE *out, int style) {
    const char *colour = COLOURS[style % COUNT_OF(COLOURS)];
    fprintf(out, "<g fill=\"%s\" stroke=\"%s\" stroke-width=\"1.5\" stroke-linejoin=\"round\">",
            colour, colour);
}

// The caller writes the path's data, and closes it.
static void open_stroke(FILE *out, int style) {
    fprintf(out, "<path fill=\"none\" stroke-dasharray=\"%s\" d=\"",
            DASHES[style / COUNT_OF(COLOURS) % COUNT_OF(DASHES)]);
}

static void draw_marker(FILE *out, int style, double x, double y) {
    fprintf(out, "<path stroke=\"none\" d=\"M%.1f %.1f%s\"/>", x, y,
            MARKERS[style % COUNT_OF(MARKERS)]);
}

static void draw_key(FILE *out, int style, double x, double y) {
    open_style(out, style);
    open_stroke(out, style);
    fprintf(out, "M%.1f %.1fh%d\"/>", x, y, KEY_WIDTH);
    draw_marker(out, style, x + KEY_WIDTH / 2.0, y);
    fputs("</g>", out);
}

void chart_draw_key(FILE *out, int style) {
    fprintf(out, "<svg width=\"%d\" height=\"10\" aria-hidden=\"true\">", KEY_WIDTH);
    draw_key(out, style, 0, 5);
    fputs("</svg>", out);
}

// Returns the legend's height. With no `out`, it only measures.
static double draw_legend(const Chart *chart, FILE *out) {
    double x = INFINITY;
    double height = 0;
    for (const Trace *trace = chart->traces; trace < chart->traces + chart->trace_count; trace++) {
        const Line *line = trace->line;
        if (line->legend == NULL) {
            continue;
        }
        double width;
        const Text shown = fit_text(line->legend, LONGEST_LEGEND - chart->left / 2, &width);
        width += KEY_WIDTH + 5;
        if (x + width > WIDTH) {
            x = chart->left;
            height += LEGEND_ROW;
        }
        if (out != NULL) {
            draw_key(out, line->style, x, height - 8);
            fprintf(out, "<text x=\"%.1f\" y=\"%.1f\">", x + KEY_WIDTH + 5, height - 4);
            markup_text(out, shown);
            fprintf(out, "%s</text>\n", shown.size < strlen(line->legend) ? "…" : "");
        }
        x += width + LEGEND_GAP;
    }
    return height;
}

static void draw_axes(const Chart *chart) {
    FILE *out = chart->out;
    const double bottom = chart->top + PLOT_HEIGHT;
    for (const Tick *tick = chart->y.ticks; tick < chart->y.ticks + chart->y.tick_count; tick++) {
        const double y = y_pixel(chart, tick->value);
        fprintf(out, "<path stroke=\"currentColor\" opacity=\".16\" d=\"M%.1f %.1fH%d\"/>",
                chart->left, y, RIGHT);
        fprintf(out, "<text class=\"y\" x=\"%.1f\" y=\"%.1f\" text-anchor=\"end\">%s</text>\n",
                chart->left - 6, y + 4, tick->label);
    }
    for (const Tick *tick = chart->x.ticks; tick < chart->x.ticks + chart->x.tick_count; tick++) {
        const double x = x_pixel(chart, tick->value);
        fprintf(out, "<path stroke=\"currentColor\" d=\"M%.1f %.1fv4\"/>", x, bottom);
        fprintf(out, "<text class=\"x\" x=\"%.1f\" y=\"%.1f\" text-anchor=\"middle\">%s</text>\n",
                x, bottom + 17, tick->label);
    }
    fprintf(out, "<path fill=\"none\" stroke=\"currentColor\" d=\"M%.1f %.1fV%.1fH%d\"/>\n",
            chart->left, chart->top, bottom, RIGHT);
    fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"middle\">%s</text>\n",
            (chart->left + RIGHT) / 2, bottom + 36, chart->design->x_title);
    fprintf(out,
            "<text transform=\"translate(13 %.1f) rotate(-90)\" text-anchor=\"middle\">%s%s"
            "</text>\n",
            chart->top + PLOT_HEIGHT / 2.0, chart->design->y_title,
            chart->y.logarithmic ? ", log scale" : "");
}

static bool is_drawn(const Trace *trace, int64_t index) {
    return index >= 0 && index < trace->count && !isnan(trace->bins[index].y);
}

// One outline for each stretch without a gap: along the highs, and back along the lows.
static void draw_band(const Chart *chart, const Trace *trace) {
    fprintf(chart->out, "<path stroke=\"none\" opacity=\"%.2f\" d=\"",
            0.25 / sqrt((double)chart->trace_count));
    for (int64_t i = 0; i < trace->count; i++) {
        if (!is_drawn(trace, i)) {
            continue;
        }
        fprintf(chart->out, "%c%.1f %.1f", is_drawn(trace, i - 1) ? 'L' : 'M',
                x_pixel(chart, trace->bins[i].x), y_pixel(chart, trace->bins[i].high));
        for (int64_t back = i; !is_drawn(trace, i + 1) && is_drawn(trace, back); back--) {
            fprintf(chart->out, "L%.1f %.1f", x_pixel(chart, trace->bins[back].x),
                    y_pixel(chart, trace->bins[back].low));
        }
    }
    fputs("\"/>", chart->out);
}

// Long lines have a marker only at the end, and at a few places that differ by style, so that lines
// which coincide can all be seen. A point between two gaps has one too.
static void draw_marks(const Chart *chart, const Trace *trace) {
    const int64_t spacing = chart->longest <= MOST_MARKED ? 1 : max_i64(trace->count / 4, 4);
    const int64_t phase = spacing * (2 * trace->line->style % 7 + 1) / 8;
    int64_t last = trace->count - 1;
    while (last > 0 && !is_drawn(trace, last)) {
        last--;
    }
    for (int64_t i = 0; i < trace->count; i++) {
        const Bin *bin = &trace->bins[i];
        const double x = x_pixel(chart, bin->x);
        const bool lone = !is_drawn(trace, i - 1) && !is_drawn(trace, i + 1);
        if (bin->y <= chart->y.high && (i % spacing == phase || lone || i == last)) {
            draw_marker(chart->out, trace->line->style, x, y_pixel(chart, bin->y));
        }
        if (bin->fault) {
            fprintf(chart->out, "<path class=\"fault\" d=\"M%.1f %.1fl6 6m0-6l-6 6\"/>", x - 3,
                    chart->top - 8);
        }
    }
}

static void draw_trace(const Chart *chart, const Trace *trace) {
    FILE *out = chart->out;
    open_style(out, trace->line->style);
    fputs("<title>", out);
    markup_string(out, trace->line->name);
    fprintf(out, "</title><g clip-path=\"url(#%s-plot)\">", chart->design->id);
    if (trace->line->count > trace->count) {
        draw_band(chart, trace);
    }
    open_stroke(out, trace->line->style);
    for (int64_t i = 0; i < trace->count; i++) {
        if (is_drawn(trace, i)) {
            fprintf(out, "%c%.1f %.1f", is_drawn(trace, i - 1) ? 'L' : 'M',
                    x_pixel(chart, trace->bins[i].x), y_pixel(chart, trace->bins[i].y));
        }
    }
    fputs("\"/></g>", out);
    draw_marks(chart, trace);
    fputs("</g>\n", out);
}

// Leaves room for the y axis's title and its widest label.
static double plot_left(const Axis *axis) {
    double widest = 28;
    for (int i = 0; i < axis->tick_count; i++) {
        double width;
        fit_text(axis->ticks[i].label, WIDTH, &width);
        widest = fmax(widest, width);
    }
    return round(28 + widest);
}

// What a chart in a file of its own starts with, in all versions.
#define FILE_SIGNATURE "<svg xmlns=\"http://www.w3.org/2000/svg\" color=\"#7d7d7d\" width="

bool chart_is_ours(const char *path) {
    return file_starts_with(path, FILE_SIGNATURE);
}

static void draw(Chart *chart, bool alone) {
    FILE *out = chart->out;
    chart->left = plot_left(&chart->y);
    chart->top = draw_legend(chart, NULL) + ABOVE_PLOT;
    const double height = chart->top + PLOT_HEIGHT + BELOW_PLOT;
    if (alone) {
        fprintf(out, FILE_SIGNATURE "\"%g\" height=\"%g\" ", 1.25 * WIDTH, 1.25 * height);
    } else {
        fputs("<svg ", out);
    }
    fprintf(out,
            "viewBox=\"0 0 %d %g\" role=\"img\" aria-label=\"%s\" fill=\"currentColor\" "
            "font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\">\n",
            WIDTH, height, chart->design->title);
    fprintf(out,
            "<clipPath id=\"%s-plot\"><rect y=\"%g\" width=\"%d\" height=\"%d\"/></clipPath>\n",
            chart->design->id, chart->top - 1, WIDTH, PLOT_HEIGHT + 2);
    draw_legend(chart, out);
    draw_axes(chart);
    for (int64_t i = 0; i < chart->trace_count; i++) {
        draw_trace(chart, &chart->traces[i]);
    }
    fputs("</svg>\n", out);
}

Status chart_draw(FILE *out, const ChartDesign *design, const Line *lines, int64_t line_count,
                  bool alone, ChartNotes *notes) {
    Chart chart = {.out = out, .design = design, .trace_count = line_count};
    *notes = (ChartNotes){0};
    TRY(ALLOCATE(&chart.traces, line_count));
    for (int64_t i = 0; i < line_count; i++) {
        trace_line(&lines[i], &chart.traces[i], notes);
        chart.longest = max_i64(chart.longest, lines[i].count);
    }
    fit_axes(&chart, notes);
    draw(&chart, alone);
    free(chart.traces);
    return STATUS_OK;
}
