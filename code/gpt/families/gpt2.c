// GPT-2: learnt positions, LayerNorm, biases everywhere, and an MLP without gates.
#include "gpt/families/decoder.h"

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    AttentionOptions attention = decoder_attention(shape);
    attention.turn = TURN_NONE;
    attention.one_matrix = true;
    add_attention(model, NORM_LAYER, attention);
    add_mlp(model, NORM_LAYER, ACTIVATION_GELU, shape->ffn);
}

#define WITH_BIAS(name, initial, scale, gguf)                                                      \
    { name ".weight", initial, scale, gguf, name ".bias" }

static const TensorSpec TENSORS[ROLES] = {
    [ROLE_EMBEDDING] = {"transformer.wte.weight", INITIAL_NORMAL, 0.02F, "token_embd", NULL},
    [ROLE_POSITIONS] = {"transformer.wpe.weight", INITIAL_NORMAL, 0.02F, "position_embd", NULL},
    [ROLE_MIXER_GAIN] = WITH_BIAS("ln_1", INITIAL_CONSTANT, 1, "attn_norm"),
    [ROLE_QUERY_KEY_VALUE] = WITH_BIAS("attn.c_attn", INITIAL_NORMAL, 0.02F, "attn_qkv"),
    [ROLE_ATTENTION_OUT] = WITH_BIAS("attn.c_proj", INITIAL_RESIDUAL, 0.02F, "attn_output"),
    [ROLE_MLP_GAIN] = WITH_BIAS("ln_2", INITIAL_CONSTANT, 1, "ffn_norm"),
    [ROLE_MLP_UP] = WITH_BIAS("mlp.c_fc", INITIAL_NORMAL, 0.02F, "ffn_up"),
    [ROLE_MLP_DOWN] = WITH_BIAS("mlp.c_proj", INITIAL_RESIDUAL, 0.02F, "ffn_down"),
    [ROLE_LAST_GAIN] = WITH_BIAS("transformer.ln_f", INITIAL_CONSTANT, 1, "output_norm"),
    [ROLE_HEAD] = {"lm_head.weight", INITIAL_NORMAL, 0.02F, "output", NULL},
};

static const Field FIELDS[] = {
    {FIELD(width), "width", 256, "n_embd", "embedding_length", 768, .multiple = 32, MOST_WIDTH},
    {FIELD(layers), "layers", 4, "n_layer", "block_count", 12, .multiple = 1, MOST_LAYERS},
    {FIELD(ffn), "ffn", SHAPE_AUTO, "n_inner", "feed_forward_length", SHAPE_AUTO, .multiple = 32,
     MOST_FFN},
    {FIELD(heads), "heads", SHAPE_AUTO, "n_head", "attention.head_count", 12, .multiple = 1,
     MOST_HEADS},
    {FIELD(head_width), .fallback = SHAPE_AUTO},
    {FIELD(kv_heads), .fallback = SHAPE_AUTO},
    {FIELD(positions), "positions", 1024, "n_positions", .hf_fallback = 1024},
    {FIELD(norm_epsilon), "norm_epsilon", 1e-5, "layer_norm_epsilon",
     "attention.layer_norm_epsilon", .hf_fallback = 1e-5},
    {FIELD(tied), "tied", true, "tie_word_embeddings", .hf_fallback = true},
    {FIELD_WORD, .hf_key = "activation_function", .hf_words = TANH_GELUS},
    {FIELD_TRUE, .hf_key = "scale_attn_weights"},
};

static const char *const ABSENT_KEYS[] = {"scale_attn_by_inverse_layer_idx", "add_cross_attention",
                                          "num_attention_heads", "auto_map", NULL};

static void derive(ModelShape *shape) {
    shape->ffn = shape->ffn == SHAPE_AUTO ? 4 * shape->width : shape->ffn;
    decoder_derive(shape);
}

static Status check(const ModelShape *shape) {
    TRY(decoder_check(shape));
    return shape->heads * shape->head_width == shape->width
               ? STATUS_OK
               : BAD_INPUT("the width must be the heads times 64, 128 or 256");
}

const Family gpt2_family = {
    .name = "gpt2",
    .hf = {"gpt2", "GPT2LMHeadModel", ABSENT_KEYS, .built_in = true, .transposed = true},
    .gguf = {.name = "gpt2"},
    DECODER_FAMILY,
    .derive = derive,
    .check = check,
    .layer_prefix = "transformer.h.",
    .last_norm = NORM_LAYER,
    .has_level_head = true,
    .reference = &gelu_decoder_reference,
};
