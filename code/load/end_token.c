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

// The head decides, so it comes first.
static Status copy_row(const SavedModel *saved, const Parameter *table, int32_t id, int32_t donor,
                       Backend *backend, Model *model, bool *copies) {
    float *values;
    TRY(ALLOCATE(&values, table->rows * table->cols));
    const Status status =
        saved_model_load_parameter(saved, table - saved->parameters.items, NULL, values);
    *copies = status == STATUS_OK && (*copies || is_untrained(table, values, id, donor));
    if (*copies) {
        backend->ops->upload(backend, model_weights(model) + table->offset + id * table->cols,
                             values + donor * table->cols, (size_t)table->cols * sizeof *values);
    }
    free(values);
    return status;
}

Status end_token_revive(const SavedModel *saved, const Tokenizer *tokenizer, Backend *backend,
                        Model *model) {
    const ParameterList *parameters = &saved->parameters;
    const int32_t id = tokenizer_usage(tokenizer)->end;
    const int32_t donor = tokenizer_end_of_text(tokenizer);
    bool copies = false;
    if (id != donor && id != NO_TOKEN) {
        TRY(copy_row(saved, parameters->head, id, donor, backend, model, &copies));
    }
    if (copies && parameters->embedding != parameters->head) {
        TRY(copy_row(saved, parameters->embedding, id, donor, backend, model, &copies));
    }
    if (copies) {
        const Text name = tokenizer_token(tokenizer, id);
        log_line("note    %.*s was never trained, so it starts with the weights of the end of text",
                 (int)name.size, name.bytes);
        model_pack_weights(model);
    }
    return STATUS_OK;
}
