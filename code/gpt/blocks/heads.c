#include "gpt/blocks/heads.h"

#include "base/size.h"

static const HeadOptions *options_of(const Block *block) {
    return (const HeadOptions *)block->options;
}

void heads_add(Structure *model, const BlockKind *kind, NormKind norm, const HeadOptions *options) {
    static const Role ROLE_OF_RUN[] = {ROLE_QUERY, ROLE_KEY, ROLE_VALUE, ROLE_ATTENTION_GATE};
    structure_add_block(model, kind, norm, ROLE_MIXER_GAIN, options, sizeof *options);
    const AttentionOptions *attention = &options->attention;
    int64_t rows[MAX_HEAD_RUNS] = {0};
    int runs = 0;
    for (; runs < MAX_HEAD_RUNS && options->runs[runs].heads > 0; runs++) {
        rows[runs] = options->runs[runs].heads * attention->head_width;
    }
    if (attention->one_matrix) {
        structure_add_matmul(model, ROLE_QUERY_KEY_VALUE, rows[QUERY] + rows[KEY] + rows[VALUE],
                             model->shape.width);
    } else {
        structure_add_stack(model, ROLE_OF_RUN, rows, runs, model->shape.width);
    }
    if (attention->head_norms) {
        structure_add_vector(model, ROLE_QUERY_GAIN, attention->head_width);
        structure_add_vector(model, ROLE_KEY_GAIN, attention->head_width);
    }
}

// Without sequences or a length.
static AttentionShape shape_of(const Block *block, const ModelPlan *plan) {
    const AttentionOptions *options = &options_of(block)->attention;
    const int64_t window =
        options->window > 0 ? options->window : max_i64(plan->length, plan->context);
    return (AttentionShape){
        .heads = options->heads,
        .kv_heads = options->kv_heads,
        .head_width = options->head_width,
        .value_width = options->head_width,
        .window = plan->context > 0 ? min_i64(window, plan->context) : window,
        .sees_self = options->sees_self,
        .null_slot = options->null_slot,
        .scale = options->scale,
        .slope = options->slope,
        .format = plan->precision.attention,
        .passes = plan->precision.attention_passes,
    };
}

// A cache keeps its window and some slack, so that its rows only now and then have to slide back.
static int64_t cache_rows(const AttentionShape *shape, const ModelPlan *plan) {
    return plan->context > 0 ? shape->window + ceil_div(shape->window, 8) + plan->length : 0;
}

static void take_keys_and_values(const Block *block, const ModelPlan *plan, Format format,
                                 Arena *arena, Tensor tensors[2]) {
    const AttentionShape shape = shape_of(block, plan);
    for (int i = 0; i < 2; i++) {
        tensors[i] =
            tensor_take(arena, format, cache_rows(&shape, plan), shape.kv_heads * shape.head_width);
    }
}

void heads_take_cache(const Block *block, const ModelPlan *plan, Arena *arena, BlockCache *cache) {
    take_keys_and_values(block, plan, plan->cache, arena, cache->tensors);
}

void heads_describe_work(const Block *block, const ModelPlan *plan, Workload *workload) {
    AttentionShape shape = shape_of(block, plan);
    shape.sequences = pass_sequences(plan);
    shape.length = plan->length;
    shape.past = cache_rows(&shape, plan);
    workload->tokens = max_i64(workload->tokens, shape.past);
    if (shape.window > workload->attention.window) {
        workload->attention = shape;
    }
}

void heads_take(Stage *stage, Arena *kept, Arena *passing) {
    const Pass *pass = stage->pass;
    const HeadOptions *options = options_of(stage->block);
    const int64_t cols = stage->linears->stack->rows;
    const int64_t attended = options->attention.heads * options->attention.head_width;
    HeadTensors *tensors = stage->tensors;
    stage->opened = take_activations(pass, kept, cols);
    tensors->inverses =
        options->runs[QUERY].norm
            ? ARENA_TAKE(kept, float, cols / options->attention.head_width * pass->tokens)
            : NULL;
    tensors->normed =
        options->attention.head_norms && pass->training
            ? take_activations(pass, kept,
                               cols - options->attention.kv_heads * options->attention.head_width)
            : (Tensor){0};
    tensors->attended = take_activations(pass, kept, attended);
    tensors->log_sums = ARENA_TAKE(kept, float, pass->tokens * options->attention.heads);
    // Where memory is slow, making this again takes little longer than fetching it would.
    stage->remakes_closing = !pass->backend->traits.has_fast_memory;
    stage->closing = take_state(pass, stage->remakes_closing ? passing : kept,
                                stage->linears[1].stack->first->cols);
    if (format_is_scaled(pass->plan->cache)) {
        take_keys_and_values(stage->block, pass->plan, FORMAT_BF16, passing, tensors->widened);
    }
    if (pass->training) {
        tensors->d_attended = take_activations(pass, passing, attended);
        tensors->d_heads = take_activations(pass, passing, cols);
    }
}

Tensor heads_run(const Stage *stage, Tensor heads, int run) {
    const HeadOptions *options = options_of(stage->block);
    int64_t first = 0;
    for (int before = 0; before < run; before++) {
        first += options->runs[before].heads;
    }
    const int64_t width = options->attention.head_width;
    return tensor_cols(heads, first * width, options->runs[run].heads * width);
}

static HeadLayout layout_of(const Stage *stage) {
    const Pass *pass = stage->pass;
    const HeadOptions *options = options_of(stage->block);
    HeadLayout layout = {
        .head_width = options->attention.head_width,
        .rope = pass->executor->ropes[options->attention.turn == TURN_LOCAL],
        .length = pass->length,
        .narrow = is_narrow(stage),
        .epsilon = (float)pass->plan->shape.norm_epsilon,
    };
    memcpy(layout.runs, options->runs, sizeof layout.runs);
    for (int run = QUERY; options->attention.head_norms && run <= KEY; run++) {
        const Parameter *gain = parameters_find(pass->weights->parameters, stage->block->layer,
                                                run == QUERY ? ROLE_QUERY_GAIN : ROLE_KEY_GAIN);
        layout.runs[run].gain = values_of(pass, gain);
        layout.runs[run].d_gain = gradient_of(pass, gain);
    }
    return layout;
}

static AttentionForward attention_of(const Stage *stage) {
    const Pass *pass = stage->pass;
    const HeadTensors *tensors = stage->tensors;
    AttentionForward op = {
        .shape = shape_of(stage->block, pass->plan),
        .q = heads_run(stage, stage->opened, QUERY),
        .k = heads_run(stage, stage->opened, KEY),
        .v = heads_run(stage, stage->opened, VALUE),
        .starts = pass->executor->batch.starts + pass->first_token,
        .out = tensors->attended,
        .log_sums = tensors->log_sums,
    };
    op.shape.sequences = pass->sequences;
    op.shape.length = pass->length;
    return op;
}

// Copies `count` rows of keys and of values.
static void copy_rows(const Pass *pass, const Tensor from[2], int64_t from_row, const Tensor to[2],
                      int64_t to_row, int64_t count) {
    for (int i = 0; i < 2; i++) {
        const Tensor source = tensor_rows(from[i], from_row, count);
        const Tensor target = tensor_rows(to[i], to_row, count);
        pass->ops->copy(pass->backend, &source, &target);
    }
}

// Keeps only the last `window` rows, moving them in pieces that do not overlap their new places.
static void slide(const Pass *pass, BlockCache *cache, int64_t window) {
    const int64_t distance = cache->filled - window;
    for (int64_t row = 0; row < window; row += distance) {
        copy_rows(pass, cache->tensors, row + distance, cache->tensors, row,
                  min_i64(distance, window - row));
    }
    cache->filled = window;
}

// Appends the keys and values of `op` to the cache, and has `op` attend to all of that.
static void attend_to_cache(const Stage *stage, AttentionForward *op) {
    const Pass *pass = stage->pass;
    BlockCache *cache = stage->cache;
    if (cache->filled + pass->tokens > cache->tensors[0].rows) {
        slide(pass, cache, op->shape.window);
    }
    copy_rows(pass, (Tensor[]){op->k, op->v}, 0, cache->tensors, cache->filled, pass->tokens);
    op->shape.past = min_i64(cache->filled, op->shape.window);
    cache->filled += pass->tokens;

    const int64_t rows = op->shape.past + pass->tokens;
    int64_t first = cache->filled - rows;
    const Tensor *source = cache->tensors;
    if (format_is_scaled(source->format)) {
        source = ((const HeadTensors *)stage->tensors)->widened;
        copy_rows(pass, cache->tensors, first, source, 0, rows);
        first = 0;
    }
    op->k = tensor_rows(source[0], first, rows);
    op->v = tensor_rows(source[1], first, rows);
}

void heads_attend(const Stage *stage, Tensor product) {
    const Pass *pass = stage->pass;
    const HeadTensors *tensors = stage->tensors;
    const HeadsForward heads = {layout_of(stage), product, stage->opened, tensors->inverses,
                                tensors->normed};
    pass->ops->heads_forward(pass->backend, &heads);
    AttentionForward attention = attention_of(stage);
    if (stage->cache != NULL) {
        attend_to_cache(stage, &attention);
    }
    pass->ops->attention_forward(pass->backend, &attention);
}

Gradient heads_differentiate(const Stage *stage) {
    const Pass *pass = stage->pass;
    const HeadTensors *tensors = stage->tensors;
    const AttentionBackward attention = {
        .forward = attention_of(stage),
        .d_out = tensors->d_attended,
        .dq = heads_run(stage, tensors->d_heads, QUERY),
        .dk = heads_run(stage, tensors->d_heads, KEY),
        .dv = heads_run(stage, tensors->d_heads, VALUE),
    };
    pass->ops->attention_backward(pass->backend, &attention);
    const HeadsBackward heads = {layout_of(stage),
                                 stage->opened,
                                 tensors->inverses,
                                 tensors->d_heads,
                                 expect_gradient(pass, opening_of(stage)),
                                 tensors->normed};
    pass->ops->heads_backward(pass->backend, &heads);
    return (Gradient){heads.gradient, heads.peaks};
}
