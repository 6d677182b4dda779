#include "gpt/layerwise.h"

#include "base/memory.h"
#include "base/size.h"
#include "gpt/internal.h"

typedef struct {
    const Layerwise *run;
    Model *model;
    Status status; // the first failure, after which the pass runs on to no purpose

    Outliers *found;       // NULL unless they are being measured
    const Linear *current; // the matmul that `powers` is about
    double *powers;        // [its inputs]: the sums of their fourth powers
    float *inputs;
} Walk;

// Loads the parameters of a layer, or those of NO_LAYER, and packs their matmuls.
static Status load(const Walk *walk, int64_t layer) {
    const Model *model = walk->model;
    const ParameterSource *source = &walk->run->source;
    for (int64_t index = 0; index < model->parameters.count; index++) {
        const Parameter *item = &model->parameters.items[index];
        if (item->layer == layer) {
            TRY(source->load(source->context, index, model->backend,
                             model->weights + item->offset));
            model_pack_after(walk->model, item);
        }
    }
    return STATUS_OK;
}

// The last layer's product would not outlast its weights, so it moves to a tensor that is free
// until the last norm.
static void before_layer(void *context, int64_t layer, Residual *residual) {
    Walk *walk = context;
    const Pass *pass = &walk->model->pass;
    if (residual->addend.data != NULL) {
        pass->ops->copy(pass->backend, &residual->addend, &pass->output.x);
        residual->addend = pass->output.x;
    }
    walk->status = walk->status == STATUS_OK ? load(walk, layer) : walk->status;
}

// In falling order. Of equal ones, the lower channel comes first.
static Outliers largest_channels(const double *powers, int64_t count) {
    Outliers largest;
    int64_t held = 0;
    for (int32_t channel = 0; channel < count; channel++) {
        int64_t place = held;
        for (; place > 0 && powers[channel] > powers[largest.channels[place - 1]]; place--) {
            if (place < OUTLIER_CHANNELS) {
                largest.channels[place] = largest.channels[place - 1];
            }
        }
        if (place < OUTLIER_CHANNELS) {
            largest.channels[place] = channel;
            held = min_i64(held + 1, OUTLIER_CHANNELS);
        }
    }
    return largest;
}

// The output layer's input may come in several chunks.
static Status measure_input(Walk *walk, const Linear *linear, Tensor x) {
    if (linear != walk->current) {
        walk->current = linear;
        free(walk->powers);
        TRY(ALLOCATE(&walk->powers, x.cols));
    }
    free(walk->inputs);
    TRY(ALLOCATE(&walk->inputs, x.rows * x.cols));
    TRY(download_tensor(walk->model->backend, walk->inputs, x));
    for (const float *row = walk->inputs; row < walk->inputs + x.rows * x.cols; row += x.cols) {
        for (int64_t channel = 0; channel < x.cols; channel++) {
            const double square = (double)row[channel] * row[channel];
            walk->powers[channel] += square * square;
        }
    }
    walk->found[linear - walk->model->linears] = largest_channels(walk->powers, x.cols);
    return STATUS_OK;
}

static void before_matmul(void *context, const Linear *linear, Tensor x) {
    Walk *walk = context;
    walk->status = walk->status == STATUS_OK ? measure_input(walk, linear, x) : walk->status;
}

static Status start(Walk *walk, const Precision *precision, const Outliers *outliers) {
    const Layerwise *run = walk->run;
    const ModelPlan plan = {
        .shape = run->shape,
        .precision = *precision,
        .outliers = outliers,
        .sequences = run->batch.sequences,
        .length = run->batch.length,
        .overlaid = true,
    };
    TRY(model_create(run->backend, &plan, &walk->model));
    walk->model->forward_watcher =
        (ForwardWatcher){before_layer, walk->found != NULL ? before_matmul : NULL, walk};
    model_set_batch(walk->model, &run->batch, 0);
    return load(walk, NO_LAYER);
}

static Status finish(Walk *walk, Status status) {
    model_destroy(walk->model);
    free(walk->powers);
    free(walk->inputs);
    return status != STATUS_OK ? status : walk->status;
}

Status layerwise_logits(const Layerwise *run, const Precision *precision, const Outliers *outliers,
                        float *logits) {
    Walk walk = {.run = run};
    Status status = start(&walk, precision, outliers);
    if (status == STATUS_OK) {
        status = model_read_logits(walk.model, 0, run->batch.sequences * run->batch.length, logits);
    }
    return finish(&walk, status);
}

Status layerwise_outliers(const Layerwise *run, Outliers *outliers) {
    for (int64_t index = 0; index < matmul_count(&run->shape); index++) {
        outliers[index] = outliers_unmeasured(); // as a recurrence's stay
    }
    const PrecisionChoice choice = precision_choice(FORMAT_FP32, FORMAT_FP32);
    Precision fp32;
    TRY(precision_resolve(&choice, &fp32));
    Walk walk = {.run = run, .found = outliers};
    const Status status = start(&walk, &fp32, NULL);
    if (status == STATUS_OK) {
        model_forward(walk.model);
    }
    return finish(&walk, status);
}
