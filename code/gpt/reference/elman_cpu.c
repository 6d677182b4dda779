// The fp32 reference of the elman model.
#include "gpt/reference/frame.h"

#include <math.h>

// What a layer computes, in order. UZ is u, then z; BEFORE is the state that each token starts
// from.
enum { N, UZ, SILU_U, BEFORE, SUM, H, GATED, FED_BACK };

static void array_widths(const ModelShape *shape, int64_t widths[MOST_LAYER_ARRAYS]) {
    widths[N] = shape->width;
    widths[UZ] = 2 * shape->inner;
    for (int array = SILU_U; array <= FED_BACK; array++) {
        widths[array] = shape->inner;
    }
}

static PlainNorm norm_of(const Reference *r, int64_t layer) {
    const PlainLinear gain =
        reference_find(r, layer, layer != NO_LAYER ? ROLE_MIXER_GAIN : ROLE_LAST_GAIN);
    return (PlainNorm){r->shape->width, (float)r->shape->norm_epsilon, gain.w, gain.dw, gain.bias,
                       gain.d_bias};
}

static float activation(Squash kind, float x) {
    const float c = fminf(fmaxf(x, -3), 3);
    switch (kind) {
    case SQUASH_PADE: return c * (27 + c * c) / (27 + 9 * c * c);
    case SQUASH_SOFTSIGN: return x / (1 + fabsf(x));
    case SQUASH_HARDTANH: return fminf(fmaxf(x, -1), 1);
    default: return tanhf(x);
    }
}

static float activation_slope(Squash kind, float x) {
    const float below = 27 + 9 * x * x;
    switch (kind) {
    case SQUASH_PADE:
        return fabsf(x) < 3 ? (27 + 3 * x * x - 18 * x * activation(kind, x)) / below : 0;
    case SQUASH_SOFTSIGN: return powf(1 + fabsf(x), -2);
    case SQUASH_HARDTANH: return fabsf(x) < 1 ? 1 : 0;
    default: return powf(coshf(x), -2);
    }
}

static bool starts_document(const Reference *r, int64_t token) {
    return r->input.batch->starts[token] == token % r->input.batch->length;
}

static void layer_forward(const Reference *r, int64_t layer) {
    const int64_t inner = r->shape->inner;
    const PlainLinear w_h = reference_find(r, layer, ROLE_RECURRENT_STATE);
    const float *b = reference_find(r, layer, ROLE_RECURRENT_BIAS).w;
    float *const *v = r->value;
    plain_layer_norm(norm_of(r, layer), r->tokens, stream_before(r, layer), v[N]);
    plain_linear(reference_find(r, layer, ROLE_RECURRENT_IN), r->tokens, v[N], v[UZ]);
    for (int64_t i = 0; i < r->tokens * inner; i++) {
        v[SILU_U][i] = plain_silu(v[UZ][i + i / inner * inner]);
    }
    plain_linear(reference_find(r, layer, ROLE_RECURRENT_DRIVE), r->tokens, v[SILU_U], v[SUM]);
    for (int64_t t = 0; t < r->tokens; t++) {
        for (int64_t i = t * inner; i < (t + 1) * inner; i++) {
            v[BEFORE][i] = starts_document(r, t) ? 0 : v[H][i - inner];
        }
        plain_linear(w_h, 1, v[BEFORE] + t * inner, v[FED_BACK] + t * inner);
        for (int64_t i = t * inner; i < (t + 1) * inner; i++) {
            v[SUM][i] += v[FED_BACK][i] + b[i % inner];
            v[H][i] = activation(r->shape->squash, v[SUM][i]);
            v[GATED][i] = v[H][i] * plain_silu(v[UZ][i + (t + 1) * inner]);
        }
    }
    add_to_stream(r, reference_find(r, layer, ROLE_RECURRENT_OUT), v[GATED],
                  stream_before(r, layer), stream_before(r, layer + 1));
}

static void layer_backward(const Reference *r, int64_t layer) {
    const int64_t inner = r->shape->inner;
    const PlainLinear w_h = reference_find(r, layer, ROLE_RECURRENT_STATE);
    float *d_b = reference_find(r, layer, ROLE_RECURRENT_BIAS).dw;
    float *const *v = r->value;
    float *const *d = r->d;
    plain_linear_backward(reference_find(r, layer, ROLE_RECURRENT_OUT), r->tokens, v[GATED],
                          r->d_stream, d[GATED]);
    for (int64_t t = r->tokens - 1; t >= 0; t--) {
        for (int64_t i = t * inner; i < (t + 1) * inner; i++) {
            const int64_t z = i + (t + 1) * inner;
            d[UZ][z] = d[GATED][i] * v[H][i] * plain_silu_slope(v[UZ][z]);
            d[H][i] += d[GATED][i] * plain_silu(v[UZ][z]);
            d[SUM][i] = d[H][i] * activation_slope(r->shape->squash, v[SUM][i]);
            d_b[i % inner] += d[SUM][i];
        }
        if (!starts_document(r, t)) {
            plain_linear_backward(w_h, 1, v[BEFORE] + t * inner, d[SUM] + t * inner,
                                  d[H] + (t - 1) * inner);
        }
    }
    plain_linear_backward(reference_find(r, layer, ROLE_RECURRENT_DRIVE), r->tokens, v[SILU_U],
                          d[SUM], d[SILU_U]);
    for (int64_t i = 0; i < r->tokens * inner; i++) {
        const int64_t u = i + i / inner * inner;
        d[UZ][u] = d[SILU_U][i] * plain_silu_slope(v[UZ][u]);
    }
    plain_linear_backward(reference_find(r, layer, ROLE_RECURRENT_IN), r->tokens, v[N], d[UZ],
                          d[N]);
    plain_layer_norm_backward(norm_of(r, layer), r->tokens, stream_before(r, layer), d[N],
                              r->d_stream);
}

static void output(const Reference *r) {
    plain_layer_norm(norm_of(r, NO_LAYER), r->tokens, stream_before(r, r->shape->layers),
                     r->value[N]);
    plain_linear(reference_find(r, NO_LAYER, ROLE_EMBEDDING), r->tokens, r->value[N], r->logits);
}

static void output_backward(const Reference *r) {
    plain_linear_backward(reference_find(r, NO_LAYER, ROLE_EMBEDDING), r->tokens, r->value[N],
                          r->logits, r->d[N]);
    plain_layer_norm_backward(norm_of(r, NO_LAYER), r->tokens, stream_before(r, r->shape->layers),
                              r->d[N], r->d_stream);
}

const ReferenceModel elman_reference = {array_widths, layer_forward,   layer_backward,
                                        output,       output_backward, .uses_gelu = false};
