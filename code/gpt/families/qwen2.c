// Qwen2 and Qwen2.5: a llama whose queries, keys and values have biases.
#include "gpt/families/decoder.h"

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    add_attention(model, NORM_RMS, decoder_attention(shape));
    add_mlp(model, NORM_RMS, ACTIVATION_SWIGLU, shape->ffn);
}

static const TensorSpec TENSORS[ROLES] = {
    DECODER_TENSORS,
    [ROLE_QUERY] = PROJECTION("q", "self_attn.q_proj.bias"),
    [ROLE_KEY] = PROJECTION("k", "self_attn.k_proj.bias"),
    [ROLE_VALUE] = PROJECTION("v", "self_attn.v_proj.bias"),
    MLP_GAIN("post_attention"),
};

static const Field FIELDS[] = {DECODER_FIELDS(SHAPE_AUTO, 32, 1e-6, 1e4, false),
                               SILU_FIELD,
                               {FIELD_LAYER_TYPES, .hf_key = "layer_types"}};

static const char *const ABSENT_KEYS[] = {"use_sliding_window", "auto_map", NULL};

static Status check_for_gguf(const ModelShape *shape) {
    return shape->heads * shape->head_width == shape->width
               ? STATUS_OK
               : BAD_INPUT(
                     "llama.cpp runs qwen2 only if its heads together are as wide as the model");
}

const Family qwen2_family = {
    .name = "qwen2",
    .hf = {"qwen2", "Qwen2ForCausalLM", ABSENT_KEYS, .built_in = true, .context = 32768},
    .gguf = {"qwen2", .check = check_for_gguf},
    LLAMA_LIKE_FAMILY,
    .reference = &silu_decoder_reference,
};
