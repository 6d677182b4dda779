#include "cli/precision_verdict.h"

#include "base/size.h"
#include "train/kl.h"

#include <stdio.h>

bool row_is_safe(const ProbeRow *row) {
    return kl_is_safe(row->mean[FIGURE_KL]);
}

// A row that a user would train in: its operands are not narrowed, and nothing in it is fp8.
static bool is_ordinary(const ProbeRow *row, Format matmul) {
    const Recipe *linear = &row->precision.linear;
    return linear->matmul == matmul && linear->params == matmul && linear->state == matmul &&
           row->precision.attention != FORMAT_E4M3;
}

// Of the formats that the device is fast in; NULL if none was measured and is safe.
static const ProbeRow *fastest_safe_row(const ProbeTable *table, const Backend *backend) {
    static const Format BY_SPEED[] = {FORMAT_INT8, FORMAT_BF16, FORMAT_FP16, FORMAT_FP32};
    for (const Format *matmul = BY_SPEED; matmul < BY_SPEED + COUNT_OF(BY_SPEED); matmul++) {
        const bool fast = *matmul == FORMAT_INT8 || backend->ops->is_native(backend, *matmul);
        for (const ProbeRow *row = table->rows; row < table->rows + table->row_count; row++) {
            if (fast && is_ordinary(row, *matmul) && row_is_safe(row)) {
                return row;
            }
        }
    }
    return NULL;
}

static void spell_setting(const ProbeRow *row, Verdict *verdict) {
    const Recipe *linear = &row->precision.linear;
    snprintf(verdict->setting, sizeof verdict->setting, "precision.matmul=%s%s",
             arithmetic_name(linear->matmul), linear->rotated ? " precision.rotate=true" : "");
}

Verdict precision_verdict(const ProbeTable *table, const Backend *backend) {
    const ProbeRow *fastest = fastest_safe_row(table, backend);
    const ProbeRow *judged = fastest != NULL ? fastest : &table->rows[table->row_count - 1];
    for (const ProbeRow *row = table->rows; row < table->rows + table->row_count; row++) {
        judged = row->configured ? row : judged;
    }
    Verdict verdict = {.safe = row_is_safe(judged), .setting = "precision.matmul=auto"};
    const char *reason = ", which checks the model and takes the fastest safe format";
    if (fastest != NULL && table->row_count > 1) {
        spell_setting(fastest, &verdict);
        reason = ", the fastest safe format on this device";
    } else if (verdict.safe) {
        spell_setting(judged, &verdict);
        reason = "";
    }
    snprintf(verdict.text, sizeof verdict.text,
             "Verdict: %s%s is %s, with a kl of %.2g against a limit of %g.\nUse %s%s.",
             judged->configured ? "the configured " : "",
             arithmetic_name(judged->precision.linear.matmul), verdict_name(verdict.safe),
             judged->mean[FIGURE_KL], MOST_SAFE_KL, verdict.setting, reason);
    return verdict;
}
