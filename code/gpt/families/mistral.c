// Mistral: a llama whose layers may all have a sliding window.
#include "gpt/families/decoder.h"

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    AttentionOptions attention = decoder_attention(shape);
    attention.window = max_i64(shape->window - 1, 0);
    add_attention(model, NORM_RMS, attention);
    add_mlp(model, NORM_RMS, ACTIVATION_SWIGLU, shape->ffn);
}

static const TensorSpec TENSORS[ROLES] = {DECODER_TENSORS, PLAIN_PROJECTIONS,
                                          MLP_GAIN("post_attention")};

static const Field FIELDS[] = {
    DECODER_FIELDS(SHAPE_AUTO, 8, 1e-5, 1e4, false),
    SILU_FIELD,
    {FIELD(window), "window", 0, "sliding_window", .hf_fallback = 4096},
};

static const char *const ABSENT_KEYS[] = {"layer_types", "auto_map", NULL};

const Family mistral_family = {
    .name = "mistral",
    .hf = {"mistral", "MistralForCausalLM", ABSENT_KEYS, .built_in = true, .context = 131072},
    .gguf = {"llama", .pairs_neighbours = true, .has_llama3_rope = true},
    LLAMA_LIKE_FAMILY,
    .reference = &silu_decoder_reference,
};
