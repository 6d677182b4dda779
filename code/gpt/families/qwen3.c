// Qwen3: a llama that normalises each head of its queries and keys.
#include "gpt/families/decoder.h"

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    AttentionOptions attention = decoder_attention(shape);
    attention.head_norms = true;
    add_attention(model, NORM_RMS, attention);
    add_mlp(model, NORM_RMS, ACTIVATION_SWIGLU, shape->ffn);
}

static const TensorSpec TENSORS[ROLES] = {DECODER_TENSORS, PLAIN_PROJECTIONS,
                                          MLP_GAIN("post_attention")};

static const Field FIELDS[] = {DECODER_FIELDS(128, 32, 1e-6, 1e4, false),
                               SILU_FIELD,
                               {FIELD_LAYER_TYPES, .hf_key = "layer_types"}};

static const char *const ABSENT_KEYS[] = {"attention_bias", "use_sliding_window", "auto_map", NULL};

const Family qwen3_family = {
    .name = "qwen3",
    .hf = {"qwen3", "Qwen3ForCausalLM", ABSENT_KEYS, .built_in = true, .context = 32768},
    .gguf = {.name = "qwen3"},
    LLAMA_LIKE_FAMILY,
    .reference = &silu_decoder_reference,
};
