#include "gpt/parameters.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/size.h"
#include "ops/rows.h"

#include <inttypes.h>
#include <stdio.h>

enum { ALIGNMENT_FLOATS = 64 }; // matrices are a multiple of this, so neighbours can be stacked

static void set_name(const ParameterList *list, Parameter *parameter, int64_t layer,
                     const char *name) {
    if (layer == NO_LAYER) {
        snprintf(parameter->name, sizeof parameter->name, "%s", name);
    } else {
        snprintf(parameter->name, sizeof parameter->name, "%s%" PRId64 ".%s", list->layer_prefix,
                 layer, name);
    }
    parameter->layer = layer;
}

// Only counts while the list has no items.
static void add(ParameterList *list, int64_t layer, const char *name, Parameter parameter) {
    set_name(list, &parameter, layer, name);
    parameter.offset = list->floats;
    if (list->items != NULL) {
        list->items[list->count] = parameter;
    }
    list->count++;
    list->floats += round_up(parameter.rows * parameter.cols, ALIGNMENT_FLOATS);
    list->trained += parameter.trained ? parameter.rows * parameter.cols : 0;
}

static Parameter matrix(int64_t rows, int64_t cols, float initial_scale) {
    return (Parameter){.rows = rows, .cols = cols, .trained = true, .initial_scale = initial_scale};
}

static Parameter token_table(int64_t rows, int64_t cols, float initial_scale) {
    Parameter table = matrix(rows, cols, initial_scale);
    table.row_per_token = true;
    return table;
}

static void add_tscale(ParameterList *list, const ModelShape *shape) {
    const int64_t width = shape->width;
    const int64_t attention = shape->heads * shape->head_width;
    list->layer_prefix = "layers.";
    add(list, NO_LAYER, "embed", token_table(shape->vocab + 1, width, 1));
    for (int64_t layer = 0; layer < shape->layers; layer++) {
        add(list, layer, "q", matrix(attention, width, 0.5F));
        add(list, layer, "k", matrix(attention, width, 0.5F));
        add(list, layer, "v", matrix(attention, width, 0.5F));
        add(list, layer, "gate", matrix(attention, width, 0.5F));
        add(list, layer, "combine", matrix(width, COMBINE_WAYS * attention, 0));
        add(list, layer, "expand", matrix(shape->ffn, width, 0.5F));
        add(list, layer, "contract", matrix(width, shape->ffn, 0));
    }
    add(list, NO_LAYER, "head", token_table(shape->vocab, width, 0.5F));
    add(list, NO_LAYER, "head_bias",
        (Parameter){.rows = 1, .cols = shape->vocab, .is_vector = true});
}

static Parameter gain(int64_t width) {
    return (Parameter){
        .rows = 1, .cols = width, .is_vector = true, .trained = true, .initial_mean = 1};
}

// The matrices that write to the residual stream start smaller, the more of them there are.
static void add_llama(ParameterList *list, const ModelShape *shape) {
    const float scale = 0.02F;
    const float residual_scale = scale / sqrtf(2 * (float)shape->layers);
    const int64_t width = shape->width;
    const int64_t queries = shape->heads * shape->head_width;
    const int64_t keys = shape->kv_heads * shape->head_width;
    list->layer_prefix = "model.layers.";
    add(list, NO_LAYER, "model.embed_tokens.weight", token_table(shape->vocab, width, scale));
    for (int64_t layer = 0; layer < shape->layers; layer++) {
        add(list, layer, "input_layernorm.weight", gain(width));
        add(list, layer, "self_attn.q_proj.weight", matrix(queries, width, scale));
        add(list, layer, "self_attn.k_proj.weight", matrix(keys, width, scale));
        add(list, layer, "self_attn.v_proj.weight", matrix(keys, width, scale));
        add(list, layer, "self_attn.o_proj.weight", matrix(width, queries, residual_scale));
        add(list, layer, "post_attention_layernorm.weight", gain(width));
        add(list, layer, "mlp.gate_proj.weight", matrix(shape->ffn, width, scale));
        add(list, layer, "mlp.up_proj.weight", matrix(shape->ffn, width, scale));
        add(list, layer, "mlp.down_proj.weight", matrix(width, shape->ffn, residual_scale));
    }
    add(list, NO_LAYER, "model.norm.weight", gain(width));
    if (!shape->tied) {
        add(list, NO_LAYER, "lm_head.weight", token_table(shape->vocab, width, scale));
    }
}

Status parameters_create(const ModelShape *shape, ParameterList *list) {
    void (*const add_all)(ParameterList *, const ModelShape *) =
        shape->arch == ARCH_LLAMA ? add_llama : add_tscale;
    ParameterList counted = {0};
    add_all(&counted, shape);
    *list = (ParameterList){0};
    TRY(ALLOCATE(&list->items, counted.count));
    add_all(list, shape);
    list->embedding = list->items;
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        list->head = item->row_per_token ? item : list->head;
    }
    return STATUS_OK;
}

void parameters_destroy(ParameterList *list) {
    free(list->items);
    *list = (ParameterList){0};
}

const Parameter *parameters_find(const ParameterList *list, int64_t layer, const char *name) {
    Parameter wanted;
    set_name(list, &wanted, layer, name);
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        if (item->layer == layer && strcmp(item->name, wanted.name) == 0) {
            return item;
        }
    }
    return NULL;
}

// The log of each token's frequency, with one added to every count.
static void set_log_frequencies(const int64_t *counts, int64_t vocab, float *bias) {
    double total = (double)vocab;
    for (int64_t token = 0; counts != NULL && token < vocab; token++) {
        total += (double)counts[token];
    }
    for (int64_t token = 0; token < vocab; token++) {
        bias[token] = (float)log((counts != NULL ? (double)counts[token] + 1 : 1) / total);
    }
}

void parameters_initialize(const ParameterList *list, uint64_t seed, const int64_t *token_counts,
                           float *weights) {
    memset(weights, 0, (size_t)list->floats * sizeof *weights);
    for (int64_t index = 0; index < list->count; index++) {
        const Parameter *item = &list->items[index];
        const uint64_t key = random_bits(random_bits(seed, RANDOM_WEIGHTS), (uint64_t)index);
        const int64_t drawn =
            item->initial_scale != 0 || item->initial_mean != 0 ? item->rows * item->cols : 0;
#pragma omp parallel for if (drawn > 1 << 20)
        for (int64_t i = 0; i < drawn; i++) {
            weights[item->offset + i] =
                item->initial_mean + item->initial_scale * random_normal(key, (uint64_t)i);
        }
    }
    const Parameter *bias = parameters_find(list, NO_LAYER, "head_bias");
    if (bias != NULL) {
        set_log_frequencies(token_counts, bias->cols, weights + bias->offset);
    }
}
