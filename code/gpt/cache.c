// What a decoder keeps from pass to pass: RoPE's angles, and the cache of a text that it reads
// piece by piece. Each layer keeps the keys and values of its own window, and some slack, so that
// the rows only now and then have to slide back.
#include "gpt/internal.h"

#include "base/memory.h"
#include "base/size.h"

AttentionShape attention_shape(const ModelPlan *plan, int64_t layer) {
    AttentionShape shape = plan->shape.family->attention(plan, layer);
    shape.heads = plan->shape.heads;
    shape.kv_heads = plan->shape.kv_heads;
    shape.head_width = shape.value_width = plan->shape.head_width;
    shape.format = plan->precision.attention;
    shape.passes = plan->precision.attention_passes;
    if (plan->context > 0) {
        shape.window = min_i64(shape.window, plan->context);
    }
    return shape;
}

static int64_t cache_capacity(const ModelPlan *plan, const AttentionShape *attention) {
    return attention->window + ceil_div(attention->window, 8) + plan->length;
}

void cache_describe_work(const ModelPlan *plan, Workload *workload) {
    AttentionShape widest = attention_shape(plan, 0);
    for (int64_t layer = 1; layer < plan->shape.layers; layer++) {
        const AttentionShape attention = attention_shape(plan, layer);
        widest = attention.window > widest.window ? attention : widest;
    }
    widest.sequences = pass_sequences(plan);
    widest.length = plan->length;
    if (plan->context > 0) {
        workload->tokens = widest.past = cache_capacity(plan, &widest);
    }
    workload->attention = widest;
}

static LayerCache layer_cache_take(const Model *model, Arena *arena, Format format, int64_t rows) {
    const int64_t cols = model->plan.shape.kv_heads * model->plan.shape.head_width;
    LayerCache cache = {.k = tensor_take(arena, format, rows, cols)};
    cache.v = tensor_take(arena, format, rows, cols);
    return cache;
}

void cache_take(Model *model, Arena *arena) {
    model->rope = ARENA_TAKE(arena, float, model->plan.length * model->plan.shape.head_width);
    if (model->plan.context == 0) {
        return;
    }
    int64_t most_rows = 0;
    for (int64_t layer = 0; layer < model->plan.shape.layers; layer++) {
        const AttentionShape attention = attention_shape(&model->plan, layer);
        const int64_t rows = cache_capacity(&model->plan, &attention);
        model->caches[layer] = layer_cache_take(model, arena, model->plan.cache, rows);
        most_rows = max_i64(most_rows, rows);
    }
    if (format_is_scaled(model->plan.cache)) {
        model->widened = layer_cache_take(model, arena, FORMAT_BF16, most_rows);
    }
}

// Copies `count` rows of keys and of values.
static void copy_rows(const Pass *pass, const LayerCache *from, int64_t from_row,
                      const LayerCache *to, int64_t to_row, int64_t count) {
    const Tensor sources[] = {tensor_rows(from->k, from_row, count),
                              tensor_rows(from->v, from_row, count)};
    const Tensor targets[] = {tensor_rows(to->k, to_row, count), tensor_rows(to->v, to_row, count)};
    pass->ops->copy(pass->backend, &sources[0], &targets[0]);
    pass->ops->copy(pass->backend, &sources[1], &targets[1]);
}

// Keeps only the last `window` rows, moving them in pieces that do not overlap their new places.
static void slide(const Pass *pass, LayerCache *cache, int64_t window) {
    const int64_t distance = cache->filled - window;
    for (int64_t row = 0; row < window; row += distance) {
        copy_rows(pass, cache, row + distance, cache, row, min_i64(distance, window - row));
    }
    cache->filled = window;
}

void cache_attend(const Pass *pass, int64_t layer, AttentionForward *op) {
    LayerCache *cache = &pass->model->caches[layer];
    if (cache->filled + pass->tokens > cache->k.rows) {
        slide(pass, cache, op->shape.window);
    }
    copy_rows(pass, &(LayerCache){.k = op->k, .v = op->v}, 0, cache, cache->filled, pass->tokens);
    op->shape.past = min_i64(cache->filled, op->shape.window);
    cache->filled += pass->tokens;

    const int64_t rows = op->shape.past + pass->tokens;
    int64_t first = cache->filled - rows;
    const LayerCache *source = cache;
    if (format_is_scaled(cache->k.format)) {
        source = &pass->model->widened;
        copy_rows(pass, cache, first, source, 0, rows);
        first = 0;
    }
    op->k = tensor_rows(source->k, first, rows);
    op->v = tensor_rows(source->v, first, rows);
}

static Status upload_rope(Model *model, int64_t first, int64_t count) {
    const ModelShape *shape = &model->plan.shape;
    const int64_t width = shape->head_width;
    const int64_t half = width / 2;
    float *table;
    TRY(ALLOCATE(&table, count * width));
    for (int64_t z = 0; z < half; z++) {
        const double frequency =
            shape_rope_frequency(shape, pow(shape->rope_theta, -(double)z / (double)half));
        for (int64_t row = 0; row < count; row++) {
            table[row * width + z] = (float)cos((double)(first + row) * frequency);
            table[row * width + half + z] = (float)sin((double)(first + row) * frequency);
        }
    }
    model->backend->ops->upload(model->backend, model->rope, table,
                                (size_t)(count * width) * sizeof *table);
    free(table);
    return STATUS_OK;
}

Status cache_seek(Model *model, int64_t first, int64_t count) {
    for (int64_t layer = 0; first == 0 && layer < model->plan.shape.layers; layer++) {
        model->caches[layer].filled = 0;
    }
    return upload_rope(model, first, count);
}
