// SmolLM3: a llama that leaves RoPE out of some layers.
#include "gpt/families/decoder.h"

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    AttentionOptions attention = decoder_attention(shape);
    attention.turn = is_every(shape->no_rope_every, layer) ? TURN_NONE : TURN_USUAL;
    add_attention(model, NORM_RMS, attention);
    add_mlp(model, NORM_RMS, ACTIVATION_SWIGLU, shape->ffn);
}

static const TensorSpec TENSORS[ROLES] = {DECODER_TENSORS, PLAIN_PROJECTIONS,
                                          MLP_GAIN("post_attention")};

static const Field FIELDS[] = {
    DECODER_FIELDS(SHAPE_AUTO, 4, 1e-6, 2e6, true),
    SILU_FIELD,
    {FIELD(no_rope_every), "no_rope_every", 4, "no_rope_layer_interval", .hf_fallback = 4},
    {FIELD_ROPE_LAYERS, .hf_key = "no_rope_layers"},
    {FIELD_LAYER_TYPES, .hf_key = "layer_types"},
};

static const char *const ABSENT_KEYS[] = {"attention_bias", "mlp_bias", "use_sliding_window",
                                          "auto_map", NULL};

static Status check_for_gguf(const ModelShape *shape) {
    return shape->no_rope_every == 4 || (shape->layers < 4 && shape->layers < shape->no_rope_every)
               ? STATUS_OK
               : BAD_INPUT("llama.cpp runs smollm3 only with model.no_rope_every = 4");
}

const Family smollm3_family = {
    .name = "smollm3",
    .hf = {"smollm3", "SmolLM3ForCausalLM", ABSENT_KEYS, .built_in = true, .context = 32768},
    .gguf = {"smollm3", .pairs_neighbours = true, .check = check_for_gguf},
    LLAMA_LIKE_FAMILY,
    .reference = &silu_decoder_reference,
};
