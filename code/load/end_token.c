#include "load/end_token.h"

#include "base/log.h"
#include "base/memory.h"

static const double TWIN_DISTANCE = 0.1; // as a part of the row's length

static bool is_twin(const float *row, const float *other, int64_t cols, double most_squared) {
    double squared = 0;
    for (int64_t i = 0; i < cols && squared <= most_squared; i++) {
        squared += (double)(row[i] - other[i]) * (row[i] - other[i]);
    }
    return squared <= most_squared;
}

static bool is_untrained(const Parameter *head, const float *values, int32_t id, int32_t donor) {
    const float *row = values + id * head->cols;
    double length_squared = 0;
    for (int64_t i = 0; i < head->cols; i++) {
        length_squared += (double)row[i] * row[i];
    }
    for (int64_t other = 0; other < head->rows; other++) {
        if (other != id && other != donor &&
            is_twin(row, values + other * head->cols, head->cols,
                    TWIN_DISTANCE * TWIN_DISTANCE * length_squared)) {
            return true;
        }
    }
    return false;
}

typedef struct {
    ParameterSource saved;
    int32_t id, donor;
} Revival;

static Status read_revived(const void *context, const Parameter *parameter, int64_t first_row,
                           int64_t rows, float *values) {
    const Revival *revival = context;
    const ParameterSource *saved = &revival->saved;
    TRY(saved->read(saved->context, parameter, first_row, rows, values));
    const int64_t row = revival->id - first_row;
    return parameter->row_per_token && row >= 0 && row < rows
               ? saved->read(saved->context, parameter, revival->donor, 1,
                             values + row * parameter->cols)
               : STATUS_OK;
}

static Status needs_revival(const Revival *revival, const Parameter *head, bool *needs) {
    float *values;
    TRY(ALLOCATE(&values, parameter_values(head)));
    const Status status = revival->saved.read(revival->saved.context, head, 0, head->rows, values);
    *needs = status == STATUS_OK && is_untrained(head, values, revival->id, revival->donor);
    free(values);
    return status;
}

Status load_with_end_token(const SavedModel *saved, const Tokenizer *tokenizer, Weights *weights) {
    const Revival revival = {saved_model_source(saved), tokenizer_usage(tokenizer)->end,
                             tokenizer_end_of_text(tokenizer)};
    bool needs = false;
    if (revival.id != revival.donor && revival.id != NO_TOKEN) {
        TRY(needs_revival(&revival, saved->parameters.head, &needs));
    }
    if (!needs) {
        return weights_load(weights, revival.saved);
    }
    const Text name = tokenizer_token(tokenizer, revival.id);
    log_line("note    %.*s was never trained, so it starts with the weights of the end of text",
             (int)name.size, name.bytes);
    return weights_load(weights, (ParameterSource){read_revived, &revival});
}
