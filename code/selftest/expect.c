#include "selftest/expect.h"

#include "num/scale.h"

#include <inttypes.h>

static const Tally EARLIER_COUNTS = {.values = 0xfffffff0U, .flushed = 20, .clipped = 3};

// Written so that an unexpected NaN disagrees.
static bool agrees(Approx actual, Approx expected) {
    if (!isfinite(expected.value)) {
        return !isfinite(actual.value);
    }
    return !isfinite(expected.error) || fabs(actual.value - expected.value) <= expected.error;
}

void expect_values(Trial *trial, const char *name, Matrix actual, Matrix expected) {
    int64_t wrong = 0;
    int64_t first = 0;
    for (int64_t i = 0; i < expected.rows; i++) {
        for (int64_t j = 0; j < expected.cols; j++) {
            if (!agrees(*at(actual, i, j), *at(expected, i, j)) && wrong++ == 0) {
                first = i * expected.cols + j;
            }
        }
    }
    if (wrong > 0) {
        const int64_t row = first / expected.cols;
        const int64_t col = first % expected.cols;
        trial_fail(trial,
                   "%s[%" PRId64 ", %" PRId64 "] is %.9g, not %.9g +- %.2g; %" PRId64 " of %" PRId64
                   " are wrong",
                   name, row, col, at(actual, row, col)->value, at(expected, row, col)->value,
                   at(expected, row, col)->error, wrong, expected.rows * expected.cols);
    }
}

static void expect_scales(Trial *trial, Tensor tensor, Matrix expected) {
    const Matrix scales = matrix_zeros(trial, tensor.rows, 1);
    for (int64_t i = 0; i < tensor.rows; i++) {
        *at(scales, i, 0) =
            scale_of_peak(tensor.format, approx_peak(at(expected, i, 0), tensor.cols));
    }
    expect_floats(trial, "row_scales", tensor.row_scales, scales);
}

void expect_tensor(Trial *trial, const char *name, Tensor tensor, Matrix expected) {
    const Matrix actual = read_tensor(trial, tensor);
    const Rounding nearest = {.format = tensor.format};
    expect_values(trial, name, actual, matrix_rounded(trial, expected, nearest));
    if (format_is_scaled(tensor.format)) {
        expect_scales(trial, tensor, expected);
    }
    if (tensor.tally != NULL) {
        expect_tally(trial, tensor.tally, tensor.format, expected, actual);
    }
}

void expect_floats(Trial *trial, const char *name, const float *floats, Matrix expected) {
    expect_values(trial, name, read_floats(trial, floats, expected.rows, expected.cols), expected);
}

void expect_narrow(Trial *trial, const char *name, Tensor tensor) {
    if (tensor.format == FORMAT_FP32) {
        const Matrix actual = read_tensor(trial, tensor);
        expect_values(trial, name, actual,
                      matrix_rounded(trial, actual, (Rounding){.format = FORMAT_BF16}));
    }
}

Tally *new_tally(Trial *trial) {
    return trial_upload(trial, &EARLIER_COUNTS, sizeof EARLIER_COUNTS);
}

static void expect_count(Trial *trial, const char *name, uint64_t count, uint64_t least,
                         uint64_t most) {
    if (count < least || count > most) {
        trial_fail(trial, "the tally's %s grew by %" PRIu64 ", not %" PRIu64 " to %" PRIu64, name,
                   count, least, most);
    }
}

// A negligible value may or may not count as flushed: its row's scale is 0.
void expect_tally(Trial *trial, const Tally *tally, Format format, Matrix before, Matrix after) {
    const double limit =
        format_is_scaled(format) ? INFINITY : format_traits(format).largest / 0.999;
    Tally least = {.values = (uint64_t)(before.rows * before.cols)};
    Tally most = least;
    for (int64_t i = 0; i < before.rows; i++) {
        for (int64_t j = 0; j < before.cols; j++) {
            const Approx value = *at(before, i, j);
            const Approx rounded = *at(after, i, j);
            const double smallest = fabs(value.value) - value.error;
            least.flushed += smallest > NEGLIGIBLE_PEAK && reach(rounded) == 0;
            most.flushed += reach(value) != 0 && !(fabs(rounded.value) > rounded.error);
            least.clipped += smallest > limit * (1 + FP32_ERROR);
            most.clipped += reach(value) > limit * (1 - FP32_ERROR);
        }
    }
    const Tally *now = trial_read(trial, (Region){tally, 1, sizeof *tally, sizeof *tally});
    expect_count(trial, "values", now->values - EARLIER_COUNTS.values, least.values, most.values);
    expect_count(trial, "flushed", now->flushed - EARLIER_COUNTS.flushed, least.flushed,
                 most.flushed);
    expect_count(trial, "clipped", now->clipped - EARLIER_COUNTS.clipped, least.clipped,
                 most.clipped);
}
