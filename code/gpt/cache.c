// Reading a text piece by piece. Each layer keeps the keys and values of its own window, and some
// slack, so that the rows only now and then have to slide back.
#include "gpt/internal.h"

#include "base/size.h"

int64_t cache_capacity(const Model *model, const AttentionShape *attention) {
    return attention->window + ceil_div(attention->window, 8) + model->plan.length;
}

static LayerCache layer_cache_take(const Model *model, Arena *arena, Format format, int64_t rows) {
    const int64_t cols = model->plan.shape.kv_heads * model->plan.shape.head_width;
    LayerCache cache = {.k = tensor_take(arena, format, rows, cols)};
    cache.v = tensor_take(arena, format, rows, cols);
    return cache;
}

void cache_take(Model *model, Arena *arena) {
    int64_t most_rows = 0;
    for (int64_t layer = 0; layer < model->plan.shape.layers; layer++) {
        const AttentionShape attention = attention_shape(&model->plan, layer);
        const int64_t rows = cache_capacity(model, &attention);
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

void model_rewind(Model *model) {
    model->position = 0;
    for (int64_t layer = 0; layer < model->plan.shape.layers; layer++) {
        model->caches[layer].filled = 0;
    }
}

Status model_extend(Model *model, const int32_t *tokens, int64_t count, float *logits) {
    for (int64_t first = 0;; first += model->plan.length) {
        const int64_t length = min_i64(model->plan.length, count - first);
        model_set_batch(model, &(Batch){1, length, .tokens = (int32_t *)tokens + first}, 0);
        TRY(upload_rope(model, model->position, length));
        model->position += length;
        if (first + length == count) {
            return model_read_logits(model, length - 1, 1, logits);
        }
        pass_forward(pass_begin(model, 0, 1, length, false));
    }
}
