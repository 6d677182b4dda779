// LlamaForCausalLM of Hugging Face transformers.
#include "gpt/families/decoder.h"

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    add_attention(model, NORM_RMS, decoder_attention(shape));
    add_mlp(model, NORM_RMS, ACTIVATION_SWIGLU, shape->ffn);
}

static const TensorSpec TENSORS[ROLES] = {DECODER_TENSORS, PLAIN_PROJECTIONS,
                                          MLP_GAIN("post_attention")};

static const Field FIELDS[] = {DECODER_FIELDS(SHAPE_AUTO, SHAPE_AUTO, 1e-5, 1e4, false),
                               SILU_FIELD};

static const char *const ABSENT_KEYS[] = {"attention_bias", "mlp_bias", "rope_interleaved",
                                          "sliding_window", "auto_map", NULL};

const Family llama_family = {
    .name = "llama",
    .hf = {"llama", "LlamaForCausalLM", ABSENT_KEYS, .built_in = true, .heads_divide_width = true},
    .gguf = {"llama", .pairs_neighbours = true, .has_llama3_rope = true},
    LLAMA_LIKE_FAMILY,
    .reference = &silu_decoder_reference,
};
