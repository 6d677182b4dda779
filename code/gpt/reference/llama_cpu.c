// The fp32 reference of the llama model: LlamaForCausalLM of Hugging Face transformers.
#include "gpt/reference/frame.h"

#include <math.h>

enum { WIDEST_HEAD = 128 };

// What a layer computes, in order. MIDDLE is the stream between its two blocks.
enum { N1, Q, K, V, A, LOG_SUMS, MIDDLE, N2, GATE, UP, F };

static void array_widths(const ModelShape *shape, int64_t widths[MOST_LAYER_ARRAYS]) {
    widths[N1] = widths[MIDDLE] = widths[N2] = shape->width;
    widths[Q] = widths[A] = shape->heads * shape->head_width;
    widths[K] = widths[V] = shape->kv_heads * shape->head_width;
    widths[LOG_SUMS] = shape->heads;
    widths[GATE] = widths[UP] = widths[F] = shape->ffn;
}

static PlainNorm norm_with(const Reference *r, PlainLinear gain) {
    return (PlainNorm){r->shape->width, (float)r->shape->norm_epsilon, gain.w, .d_gain = gain.dw};
}

typedef struct {
    PlainNorm input_norm, middle_norm;
    PlainLinear q, k, v, o, gate, up, down;
    PlainAttention attention;
} Layer;

static Layer layer_of(const Reference *r, int64_t layer) {
    return (Layer){
        .input_norm = norm_with(r, reference_named(r, layer, "input_layernorm.weight")),
        .middle_norm = norm_with(r, reference_named(r, layer, "post_attention_layernorm.weight")),
        .q = reference_named(r, layer, "self_attn.q_proj.weight"),
        .k = reference_named(r, layer, "self_attn.k_proj.weight"),
        .v = reference_named(r, layer, "self_attn.v_proj.weight"),
        .o = reference_named(r, layer, "self_attn.o_proj.weight"),
        .gate = reference_named(r, layer, "mlp.gate_proj.weight"),
        .up = reference_named(r, layer, "mlp.up_proj.weight"),
        .down = reference_named(r, layer, "mlp.down_proj.weight"),
        .attention = {.batch = r->input.batch,
                      .heads = r->shape->heads,
                      .kv_heads = r->shape->kv_heads,
                      .head_width = r->shape->head_width,
                      .window = r->input.batch->length,
                      .scale = 1 / sqrtf((float)r->shape->head_width),
                      .q = r->value[Q],
                      .k = r->value[K],
                      .v = r->value[V],
                      .out = r->value[A],
                      .log_sums = r->value[LOG_SUMS]},
    };
}

// Llama 3 slows the waves that turn few times in the original context, leaves those that turn many
// times, and blends in between.
static double stretched(const RopeScaling *scaling, double frequency) {
    const double turns = (double)scaling->original_max_position_embeddings * frequency / (2 * M_PI);
    if (scaling->factor == 0 || turns > scaling->high_freq_factor) {
        return frequency;
    }
    if (turns <= scaling->low_freq_factor) {
        return frequency / scaling->factor;
    }
    const double kept =
        (turns - scaling->low_freq_factor) / (scaling->high_freq_factor - scaling->low_freq_factor);
    return frequency * (kept + (1 - kept) / scaling->factor);
}

static void rope(const Reference *r, int direction, float *q, float *k) {
    const ModelShape *shape = r->shape;
    double frequencies[WIDEST_HEAD / 2];
    for (int64_t z = 0; z < shape->head_width / 2; z++) {
        const double exponent = -2 * (double)z / (double)shape->head_width;
        frequencies[z] = stretched(&shape->rope_scaling, pow(shape->rope_theta, exponent));
    }
    plain_rope(r->input.batch, shape->heads, shape->head_width, frequencies, direction, q);
    plain_rope(r->input.batch, shape->kv_heads, shape->head_width, frequencies, direction, k);
}

static void layer_forward(const Reference *r, int64_t index) {
    const Layer layer = layer_of(r, index);
    float *const *v = r->value;
    plain_norm(layer.input_norm, r->tokens * r->shape->width, stream_before(r, index), v[N1]);
    plain_linear(layer.q, r->tokens, v[N1], v[Q]);
    plain_linear(layer.k, r->tokens, v[N1], v[K]);
    plain_linear(layer.v, r->tokens, v[N1], v[V]);
    rope(r, 1, v[Q], v[K]);
    plain_attention(&layer.attention);
    add_to_stream(r, layer.o, v[A], stream_before(r, index), v[MIDDLE]);

    plain_norm(layer.middle_norm, r->tokens * r->shape->width, v[MIDDLE], v[N2]);
    plain_linear(layer.gate, r->tokens, v[N2], v[GATE]);
    plain_linear(layer.up, r->tokens, v[N2], v[UP]);
    for (int64_t i = 0; i < r->tokens * r->shape->ffn; i++) {
        v[F][i] = plain_silu(v[GATE][i]) * v[UP][i];
    }
    add_to_stream(r, layer.down, v[F], v[MIDDLE], stream_before(r, index + 1));
}

static void layer_backward(const Reference *r, int64_t index) {
    const Layer layer = layer_of(r, index);
    const int64_t count = r->tokens * r->shape->width;
    float *const *v = r->value;
    float *const *d = r->d;
    plain_linear_backward(layer.down, r->tokens, v[F], r->d_stream, d[F]);
    for (int64_t i = 0; i < r->tokens * r->shape->ffn; i++) {
        d[GATE][i] = d[F][i] * v[UP][i] * plain_silu_slope(v[GATE][i]);
        d[UP][i] = d[F][i] * plain_silu(v[GATE][i]);
    }
    plain_linear_backward(layer.gate, r->tokens, v[N2], d[GATE], d[N2]);
    plain_linear_backward(layer.up, r->tokens, v[N2], d[UP], d[N2]);
    plain_norm_backward(layer.middle_norm, count, v[MIDDLE], d[N2], r->d_stream);

    plain_linear_backward(layer.o, r->tokens, v[A], r->d_stream, d[A]);
    plain_attention_backward(&layer.attention, d[A], d[Q], d[K], d[V]);
    rope(r, -1, d[Q], d[K]);
    plain_linear_backward(layer.q, r->tokens, v[N1], d[Q], d[N1]);
    plain_linear_backward(layer.k, r->tokens, v[N1], d[K], d[N1]);
    plain_linear_backward(layer.v, r->tokens, v[N1], d[V], d[N1]);
    plain_norm_backward(layer.input_norm, count, stream_before(r, index), d[N1], r->d_stream);
}

static PlainNorm last_norm(const Reference *r) {
    return norm_with(r, reference_named(r, NO_LAYER, "model.norm.weight"));
}

static PlainLinear head(const Reference *r) {
    return reference_named(r, NO_LAYER,
                           r->shape->tied ? "model.embed_tokens.weight" : "lm_head.weight");
}

static void output(const Reference *r) {
    plain_norm(last_norm(r), r->tokens * r->shape->width, stream_before(r, r->shape->layers),
               r->value[N1]);
    plain_linear(head(r), r->tokens, r->value[N1], r->logits);
}

static void output_backward(const Reference *r) {
    plain_linear_backward(head(r), r->tokens, r->value[N1], r->logits, r->d[N1]);
    plain_norm_backward(last_norm(r), r->tokens * r->shape->width,
                        stream_before(r, r->shape->layers), r->d[N1], r->d_stream);
}

const ReferenceModel llama_reference = {array_widths, layer_forward, layer_backward, output,
                                        output_backward};
