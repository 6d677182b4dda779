#include "gpt/families/decoder.h"

#include <inttypes.h>
#include <stdio.h>

void decoder_derive(ModelShape *shape) {
    if (shape->head_width == SHAPE_AUTO) {
        shape->head_width = shape->heads == SHAPE_AUTO ? 64 : shape->width / shape->heads;
    }
    if (shape->heads == SHAPE_AUTO) {
        shape->heads = ceil_div(shape->width, shape->head_width);
    }
    shape->kv_heads = shape->kv_heads == SHAPE_AUTO ? shape->heads : shape->kv_heads;
    shape->ffn = shape->ffn == SHAPE_AUTO ? round_up(8 * shape->width / 3, 64) : shape->ffn;
    shape->query_scalar =
        shape->query_scalar == SHAPE_AUTO ? shape->head_width : shape->query_scalar;
}

Status decoder_check(const ModelShape *shape) {
    if (shape->heads % shape->kv_heads != 0) {
        return BAD_INPUT("kv_heads is %" PRId64 ", and must divide the %" PRId64 " heads",
                         shape->kv_heads, shape->heads);
    }
    if (shape->head_width != 64 && shape->head_width != 128 && shape->head_width != 256) {
        return BAD_INPUT("a head must be 64, 128 or 256 wide, not %" PRId64 "; %" PRId64
                         " heads suit a width of %" PRId64 " or %" PRId64,
                         shape->head_width, shape->heads, 64 * shape->heads, 128 * shape->heads);
    }
    if (shape->window == 1) {
        return BAD_INPUT("a sliding window must hold at least 2 tokens");
    }
    const bool turns = shape->positions == 0;
    return !turns || shape->rope_theta > 1 ||
                   (shape->rope_theta == 1 && shape->rope_scaling.kind != ROPE_YARN)
               ? STATUS_OK
               : BAD_INPUT("rope_theta must be at least 1, and with YaRN above it");
}

DimsText decoder_describe(const ModelShape *shape) {
    DimsText words;
    snprintf(words.text, sizeof words.text, "%s, width %d, %d layers, %d/%d heads, ffn %d",
             shape->family->name, (int)shape->width, (int)shape->layers, (int)shape->heads,
             (int)shape->kv_heads, (int)shape->ffn);
    return words;
}

AttentionOptions decoder_attention(const ModelShape *shape) {
    return (AttentionOptions){shape->heads, shape->kv_heads, shape->head_width, .sees_self = true,
                              .scale = 1 / sqrtf((float)shape->head_width)};
}
