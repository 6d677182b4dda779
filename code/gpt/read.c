// Bringing a model's results to the host.
#include "gpt/internal.h"

#include "base/memory.h"
#include "base/size.h"

Status download_tensor(Backend *backend, float *host, Tensor tensor) {
    const int64_t rows_at_once = tensor.stride == tensor.cols ? tensor.rows : 1;
    for (int64_t row = 0; row < tensor.rows; row += rows_at_once) {
        TRY(backend->ops->download(backend, host + row * tensor.cols, tensor_row_data(&tensor, row),
                                   (size_t)(rows_at_once * tensor.cols) * sizeof *host));
    }
    return STATUS_OK;
}

Status model_read_losses(Model *model, float *losses) {
    const Batch *batch = &model->batch;
    return download_tensor(model->backend, losses,
                           tensor_of_floats(model->losses, batch->sequences, batch->length));
}

Status model_read_logits(Model *model, int64_t first, int64_t count, float *logits) {
    const Batch *batch = &model->batch;
    const int64_t end = first + count;
    for (int64_t token = first; token < end;) {
        const int64_t sequence = token / batch->length;
        const int64_t sequences =
            min_i64(model->plan.micro_batch, ceil_div(end, batch->length) - sequence);
        const Pass *pass = pass_begin(model, sequence, sequences, batch->length, false);
        pass_forward(pass);
        const int64_t pass_end = min_i64(end, pass->first_token + pass->tokens);
        while (token < pass_end) {
            const int64_t rows = min_i64(pass->output.logits.rows, pass_end - token);
            TRY(download_tensor(model->backend, logits + (token - first) * model->plan.shape.vocab,
                                output_logits(pass, token - pass->first_token, rows).tensor));
            token += rows;
        }
    }
    return STATUS_OK;
}

void model_rewind(Model *model) {
    model->position = 0;
}

Status model_extend(Model *model, const int32_t *tokens, int64_t count, float *logits) {
    for (int64_t first = 0;; first += model->plan.length) {
        const int64_t length = min_i64(model->plan.length, count - first);
        model_set_batch(model, &(Batch){1, length, .tokens = (int32_t *)tokens + first}, 0);
        TRY(model->family->layers->seek(model, model->position, length));
        model->position += length;
        if (first + length == count) {
            return model_read_logits(model, length - 1, 1, logits);
        }
        pass_forward(pass_begin(model, 0, 1, length, false));
    }
}

Status model_read_layer_output(Model *model, int64_t layer, float *output) {
    const bool last = layer == model->plan.shape.layers - 1;
    return download_tensor(model->backend, output,
                           last ? model->pass.output.x : model->pass.inputs[layer + 1]);
}

Status model_read_tallies(Model *model, MatmulTally **tallies, int64_t *count) {
    TRY(ALLOCATE(tallies, model->linear_count));
    *count = model->linear_count;
    for (int64_t index = 0; index < *count; index++) {
        const Linear *linear = &model->linears[index];
        Tally both[2];
        const Status status =
            model->backend->ops->download(model->backend, both, linear->tallies, sizeof both);
        if (status != STATUS_OK) {
            free(*tallies);
            *tallies = NULL;
            return status;
        }
        (*tallies)[index] = (MatmulTally){
            .first = linear->first,
            .parameter_count = linear->parameter_count,
            .quantizer = quantizers_of(&linear->weight->recipe).y.w,
            .outliers = linear->weight->outliers,
            .inputs = both[0],
            .gradients = both[1],
        };
    }
    return STATUS_OK;
}
