// A model's memory: planning it, allocating it, and filling it from the host.
#include "gpt/internal.h"

#include "base/memory.h"
#include "base/size.h"

Tensor parameter_tensor(const Parameter *parameter, float *flat) {
    float *data = flat != NULL ? flat + parameter->offset : NULL;
    return tensor_of_floats(data, parameter->rows, parameter->cols);
}

Tensor parameter_gradient(const Model *model, const Parameter *parameter) {
    return parameter_tensor(parameter, parameter->trained ? model->gradients : NULL);
}

// One scale for a tensor is there to be compared with plain int8.
bool model_rotates(const Family *family, const PrecisionChoice *choice) {
    const bool by_default = family->grows_outliers && !choice->one_scale;
    return choice->rotate == PRECISION_AUTO ? by_default : choice->rotate;
}

// Queries that are not normalised, as in a pretrained llama, can be too uneven for fp8.
// A model without attention has no use for its format, and so never lacks it.
Status model_resolve_precision(const Backend *backend, const Family *family,
                               PrecisionChoice *choice, Precision *precision) {
    if (is_recurrent(family)) {
        choice->attention = FORMAT_FP32;
    } else if (!family->gated && choice->attention == PRECISION_AUTO &&
               format_is_scaled(backend->default_attention)) {
        choice->attention = FORMAT_BF16;
    }
    if (choice->matmul == PRECISION_AUTO) {
        choice->matmul = (int)backend->default_matmul;
    }
    if (precision_has_int8(choice)) {
        choice->rotate = model_rotates(family, choice);
    }
    return backend_resolve_precision(backend, choice, precision);
}

Mixing model_mixing(const Family *family, const Precision *precision) {
    return is_recurrent(family) ? (Mixing){"recurrence", format_name(precision->recurrence.matmul)}
                                : (Mixing){"attention", arithmetic_name(precision->attention)};
}

static int64_t pass_tokens(const ModelPlan *plan) {
    return plan->micro_batch * plan->length;
}

static const Parameter *find_if_named(const Model *model, int64_t layer, const char *name) {
    return name != NULL ? parameters_find(&model->parameters, layer, name) : NULL;
}

int64_t matmul_count(const ModelShape *shape) {
    return shape->layers * shape->family->linear_count + 1;
}

const Parameter *matmul_weight(const ModelShape *shape, const ParameterList *list, int64_t index) {
    const Family *family = shape->family;
    const int64_t layer = index / family->linear_count;
    const char *name = family->linears[index % family->linear_count].first;
    return layer < shape->layers ? parameters_find(list, layer, name) : list->head;
}

static void describe_linear(Model *model, int64_t index, LinearName name) {
    const ModelPlan *plan = &model->plan;
    const Parameter *first = matmul_weight(&plan->shape, &model->parameters, index);
    Tensor master = parameter_tensor(first, NULL);
    for (int64_t next = 1; next < name.parameter_count; next++) {
        master.rows += first[next].rows;
    }
    const bool is_head = first->layer == NO_LAYER;
    const Recipe inner = name.recurrent ? plan->precision.recurrence : plan->precision.linear;
    model->linear_weights[index] = (Weight){
        .master = master,
        .alpha = model->family->unit_weights ? 1 / sqrtf((float)master.cols) : 1,
        .recipe = is_head ? plan->precision.head : inner,
        .max_tokens = is_head ? logit_chunk(model, pass_tokens(plan)) : pass_tokens(plan),
        .backward = plan->training,
        .outliers = plan->outliers != NULL ? plan->outliers[index] : outliers_unmeasured(),
    };
    model->linears[index] = (Linear){
        .first = first,
        .parameter_count = name.parameter_count,
        .gain = find_if_named(model, first->layer, name.gain),
        .bias = find_if_named(model, first->layer, name.bias),
        .weight = &model->linear_weights[index],
    };
}

// Sets up all that lives on the host.
static Status describe(Model *model, Backend *backend, const ModelPlan *plan) {
    const Family *family = plan->shape.family;
    const int64_t layers = plan->shape.layers;
    model->backend = backend;
    model->family = family;
    model->plan = *plan;
    if (plan->micro_batch == 0 || plan->micro_batch > plan->sequences) {
        model->plan.micro_batch = plan->sequences;
    }
    model->linear_count = matmul_count(&plan->shape);
    TRY(parameters_create(&plan->shape, &model->parameters));
    TRY(parameters_freeze(&model->parameters, plan->frozen));
    if (plan->overlaid) {
        parameters_overlay_layers(&model->parameters);
    }
    TRY(ALLOCATE(&model->linears, model->linear_count));
    TRY(ALLOCATE(&model->linear_weights, model->linear_count));
    TRY(ALLOCATE(&model->caches, layers));
    TRY(ALLOCATE(&model->pass.inputs, layers));
    TRY(ALLOCATE(&model->pass.kept, layers * (int64_t)family->layers->kept_bytes));
    TRY(memory_status(model->pass.shared = memory_zeroed(1, family->layers->shared_bytes)));
    for (int64_t index = 0; index < model->linear_count - 1; index++) {
        describe_linear(model, index, family->linears[index % family->linear_count]);
    }
    LinearName head = family->head;
    head.parameter_count = 1;
    describe_linear(model, model->linear_count - 1, head);
    return STATUS_OK;
}

AttentionShape model_widest_attention(const ModelPlan *plan) {
    Workload workload = {0};
    plan->shape.family->layers->describe_work(plan, &workload);
    return workload.attention;
}

static Workload workload_of(const Model *model) {
    const ModelPlan *plan = &model->plan;
    Workload workload = {
        .weights = model->linear_weights,
        .weight_count = model->linear_count,
        .tokens = pass_tokens(plan),
        .backward = plan->training,
        .converts_attention = plan->precision.activations != plan->precision.attention,
    };
    model->family->layers->describe_work(plan, &workload);
    for (int64_t index = 0; index < model->linear_count; index++) {
        const Tensor *master = &model->linear_weights[index].master;
        workload.widest_row = max_i64(workload.widest_row, max_i64(master->rows, master->cols));
    }
    return workload;
}

static void take_linear(Model *model, Arena *arena, Linear *linear) {
    Weight *weight = linear->weight;
    weight->master.data = parameter_tensor(linear->first, model->weights).data;
    const size_t bytes = model->backend->ops->packed_bytes(model->backend, weight);
    weight->packed = model->plan.overlaid && linear->first->layer > 0
                         ? weight[-model->family->linear_count].packed
                         : arena_take(arena, 1, bytes);
    linear->gradient = weight->master;
    linear->gradient.data = parameter_gradient(model, linear->first).data;
    linear->tallies = model->plan.tally ? ARENA_TAKE(arena, Tally, 2) : NULL;
}

static void take_batch(Model *model, Arena *arena) {
    const int64_t tokens = model->plan.sequences * model->plan.length;
    model->batch.tokens = ARENA_TAKE(arena, int32_t, tokens);
    model->batch.targets = ARENA_TAKE(arena, int32_t, tokens);
    model->batch.weights = ARENA_TAKE(arena, float, tokens);
    model->batch.starts = ARENA_TAKE(arena, int32_t, tokens);
    model->losses = ARENA_TAKE(arena, float, tokens);
}

// Carves `memory`, which is NULL to count, and returns its size.
static size_t lay_out(Model *model, void *memory) {
    const ModelPlan *plan = &model->plan;
    Arena arena = {.base = memory};
    model->weights = ARENA_TAKE(&arena, float, model->parameters.floats);
    model->gradients = plan->training ? ARENA_TAKE(&arena, float, model->parameters.floats) : NULL;
    for (int64_t index = 0; index < model->linear_count; index++) {
        take_linear(model, &arena, &model->linears[index]);
    }
    model->channel_mask = ARENA_TAKE(&arena, float, plan->shape.width);
    model->step = ARENA_TAKE(&arena, StepInput, 1);
    take_batch(model, &arena);
    model->family->layers->take_lasting(model, &arena);

    const Workload workload = workload_of(model);
    model->scratch =
        arena_take(&arena, 1, model->backend->ops->scratch_bytes(model->backend, &workload));

    model->activations = (Arena){0};
    pass_begin(model, 0, plan->micro_batch, plan->length, plan->training);
    model->activations = (Arena){.base = arena_take(&arena, 1, model->activations.used)};
    return arena.used;
}

Status model_bytes(const Backend *backend, const ModelPlan *plan, size_t *bytes) {
    Model *model;
    TRY(ALLOCATE(&model, 1));
    const Status status = describe(model, (Backend *)backend, plan);
    if (status == STATUS_OK) {
        *bytes = lay_out(model, NULL);
    }
    model_destroy(model);
    return status;
}

static Status check_libraries(const Model *model) {
    Backend *backend = model->backend;
    const Workload workload = workload_of(model);
    return backend->ops->check_libraries != NULL ? backend->ops->check_libraries(backend, &workload)
                                                 : STATUS_OK;
}

Status model_check_libraries(Backend *backend, const ModelPlan *plan) {
    Model *model;
    TRY(ALLOCATE(&model, 1));
    Status status = describe(model, backend, plan);
    if (status == STATUS_OK) {
        status = check_libraries(model);
    }
    model_destroy(model);
    return status;
}

static Status upload_full_mask(Model *model) {
    float *ones;
    TRY(ALLOCATE(&ones, model->plan.shape.width));
    for (int64_t channel = 0; channel < model->plan.shape.width; channel++) {
        ones[channel] = 1;
    }
    model_set_channel_mask(model, ones);
    free(ones);
    return STATUS_OK;
}

static Status build(Model *model, Backend *backend, const ModelPlan *plan) {
    TRY(describe(model, backend, plan));
    TRY(check_libraries(model));
    model->memory_bytes = lay_out(model, NULL);
    TRY(backend->ops->allocate(backend, model->memory_bytes, &model->memory));
    lay_out(model, model->memory);
    const Workload workload = workload_of(model);
    TRY(backend->ops->bind_scratch(backend, &workload, model->scratch));
    TRY(model->family->layers->seek(model, 0, plan->length));
    return upload_full_mask(model);
}

Status model_create(Backend *backend, const ModelPlan *plan, Model **model) {
    TRY(ALLOCATE(model, 1));
    const Status status = build(*model, backend, plan);
    if (status != STATUS_OK) {
        model_destroy(*model);
        *model = NULL;
    }
    return status;
}

void model_destroy(Model *model) {
    if (model == NULL) {
        return;
    }
    if (model->memory != NULL) {
        model->backend->ops->release(model->backend, model->memory, model->memory_bytes);
    }
    parameters_destroy(&model->parameters);
    free(model->linears);
    free(model->linear_weights);
    free(model->caches);
    free(model->pass.inputs);
    free(model->pass.kept);
    free(model->pass.shared);
    free(model);
}

const ParameterList *model_parameters(const Model *model) {
    return &model->parameters;
}

float *model_weights(const Model *model) {
    return model->weights;
}

float *model_gradients(const Model *model) {
    return model->gradients;
}

StepInput *model_step_input(const Model *model) {
    return model->step;
}

// Copies `count` 4-byte values to the back end, or zeros if there are none.
static void upload_words(Model *model, void *memory, const void *host, int64_t count) {
    Backend *backend = model->backend;
    if (host != NULL) {
        backend->ops->upload(backend, memory, host, (size_t)count * 4);
    } else {
        backend->ops->zero(backend, memory, (size_t)count * 4);
    }
}

void model_set_weights(Model *model, const float *weights) {
    upload_words(model, model->weights, weights, model->parameters.floats);
    model_pack_weights(model);
}

void model_pack_weights(Model *model) {
    for (int64_t index = 0; index < model->linear_count; index++) {
        model->backend->ops->pack_weight(model->backend, &model->linear_weights[index]);
    }
}

void model_pack_after(Model *model, const Parameter *changed) {
    for (const Linear *linear = model->linears; linear <= head_linear(model); linear++) {
        if (linear->first + linear->parameter_count - 1 == changed) {
            model->backend->ops->pack_weight(model->backend, linear->weight);
        }
    }
}

void model_set_batch(Model *model, const Batch *batch, int64_t first_token) {
    const int64_t tokens = batch->sequences * batch->length;
    model->batch.sequences = batch->sequences;
    model->batch.length = batch->length;
    model->first_token = first_token;
    upload_words(model, model->batch.tokens, batch->tokens, tokens);
    upload_words(model, model->batch.targets, batch->targets, tokens);
    upload_words(model, model->batch.weights, batch->weights, tokens);
    upload_words(model, model->batch.starts, batch->starts, tokens);
}

void model_set_channel_mask(Model *model, const float *mask) {
    upload_words(model, model->channel_mask, mask, model->plan.shape.width);
}
