// The llama architecture: LlamaForCausalLM of Hugging Face transformers.
#include "base/size.h"
#include "gpt/blocks/blocks.h"
#include "gpt/reference/frame.h"
#include "gpt/shape/family.h"

#include <inttypes.h>
#include <stdio.h>

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    add_attention(model, NORM_RMS,
                  (AttentionOptions){shape->heads, shape->kv_heads, shape->head_width,
                                     .sees_self = true,
                                     .scale = 1 / sqrtf((float)shape->head_width)});
    add_mlp(model, NORM_RMS, ACTIVATION_SWIGLU, shape->ffn);
}

// The name in checkpoints, the initial values and their scale, and the name in GGUF.
static const TensorSpec TENSORS[ROLES] = {
    [ROLE_EMBEDDING] = {"model.embed_tokens.weight", INITIAL_NORMAL, 0.02F, "token_embd"},
    [ROLE_MIXER_GAIN] = {"input_layernorm.weight", INITIAL_CONSTANT, 1, "attn_norm"},
    [ROLE_QUERY] = {"self_attn.q_proj.weight", INITIAL_NORMAL, 0.02F, "attn_q"},
    [ROLE_KEY] = {"self_attn.k_proj.weight", INITIAL_NORMAL, 0.02F, "attn_k"},
    [ROLE_VALUE] = {"self_attn.v_proj.weight", INITIAL_NORMAL, 0.02F, "attn_v"},
    [ROLE_ATTENTION_OUT] = {"self_attn.o_proj.weight", INITIAL_RESIDUAL, 0.02F, "attn_output"},
    [ROLE_MLP_GAIN] = {"post_attention_layernorm.weight", INITIAL_CONSTANT, 1, "ffn_norm"},
    [ROLE_MLP_GATE] = {"mlp.gate_proj.weight", INITIAL_NORMAL, 0.02F, "ffn_gate"},
    [ROLE_MLP_UP] = {"mlp.up_proj.weight", INITIAL_NORMAL, 0.02F, "ffn_up"},
    [ROLE_MLP_DOWN] = {"mlp.down_proj.weight", INITIAL_RESIDUAL, 0.02F, "ffn_down"},
    [ROLE_LAST_GAIN] = {"model.norm.weight", INITIAL_CONSTANT, 1, "output_norm"},
    [ROLE_HEAD] = {"lm_head.weight", INITIAL_NORMAL, 0.02F, "output"},
};

static const char *const SILU[] = {"silu", "swish", NULL};

// The member, its setting, its default, and its keys in config.json and in GGUF.
static const Field FIELDS[] = {
    {FIELD(width), "width", 256, "hidden_size", "embedding_length", .multiple = 32, MOST_WIDTH},
    {FIELD(layers), "layers", 4, "num_hidden_layers", "block_count", .multiple = 1, MOST_LAYERS},
    {FIELD(ffn), "ffn", SHAPE_AUTO, "intermediate_size", "feed_forward_length", .multiple = 32,
     MOST_FFN},
    {FIELD(heads), "heads", SHAPE_AUTO, "num_attention_heads", "attention.head_count",
     .multiple = 1, MOST_HEADS},
    {FIELD(head_width), "head_width", SHAPE_AUTO, "head_dim", .hf_fallback = SHAPE_AUTO},
    {FIELD(kv_heads), "kv_heads", SHAPE_AUTO, "num_key_value_heads", "attention.head_count_kv",
     .hf_fallback = SHAPE_AUTO},
    {FIELD(head_width), NULL, SHAPE_AUTO, NULL, "attention.key_length"},
    {FIELD(head_width), NULL, SHAPE_AUTO, NULL, "attention.value_length"},
    {FIELD_WORD, .hf_key = "hidden_act", .hf_words = SILU},
    {FIELD(norm_epsilon), "norm_epsilon", 1e-5, "rms_norm_eps", "attention.layer_norm_rms_epsilon",
     .hf_fallback = 1e-6},
    {FIELD(head_width), NULL, SHAPE_AUTO, NULL, "rope.dimension_count"},
    {FIELD(rope_theta), "rope_theta", 10000, NULL, "rope.freq_base"},
    {FIELD(rope_scaling.factor), "rope_factor", 0},
    {FIELD(rope_scaling.low_freq_factor), "rope_low_freq_factor", 1},
    {FIELD(rope_scaling.high_freq_factor), "rope_high_freq_factor", 4},
    {FIELD(rope_scaling.original_max_position_embeddings), "rope_original_context", 8192},
    {FIELD_ROPE, .hf_key = "rope_theta"},
    {FIELD(tied), "tied", false, "tie_word_embeddings"},
};

// Options of Llama and of its near relatives.
static const char *const ABSENT_KEYS[] = {
    "attention_bias", "mlp_bias", "attention_dropout", "rope_interleaved", "sliding_window",
    "auto_map",       NULL};

static void derive(ModelShape *shape) {
    if (shape->head_width == SHAPE_AUTO) {
        shape->head_width = shape->heads == SHAPE_AUTO ? 64 : shape->width / shape->heads;
    }
    if (shape->heads == SHAPE_AUTO) {
        shape->heads = ceil_div(shape->width, shape->head_width);
    }
    shape->kv_heads = shape->kv_heads == SHAPE_AUTO ? shape->heads : shape->kv_heads;
    shape->ffn = shape->ffn == SHAPE_AUTO ? round_up(8 * shape->width / 3, 64) : shape->ffn;
    if (shape->rope_scaling.factor == 0) {
        shape->rope_scaling = (RopeScaling){0};
    }
}

static Status check(const ModelShape *shape) {
    const RopeScaling *scaling = &shape->rope_scaling;
    if (shape->heads % shape->kv_heads != 0) {
        return BAD_INPUT("kv_heads is %" PRId64 ", and must divide the %" PRId64 " heads",
                         shape->kv_heads, shape->heads);
    }
    if (shape->head_width != 64 && shape->head_width != 128) {
        return BAD_INPUT("a head must be 64 or 128 wide, not %" PRId64 "; %" PRId64
                         " heads suit a width of %" PRId64 " or %" PRId64,
                         shape->head_width, shape->heads, 64 * shape->heads, 128 * shape->heads);
    }
    if (scaling->factor > 0 && scaling->high_freq_factor <= scaling->low_freq_factor) {
        return BAD_INPUT("rope_high_freq_factor must be above rope_low_freq_factor");
    }
    return shape->rope_theta >= 1 ? STATUS_OK : BAD_INPUT("rope_theta must be at least 1");
}

static DimsText describe_shape(const ModelShape *shape) {
    DimsText words;
    snprintf(words.text, sizeof words.text, "llama, width %d, %d layers, %d/%d heads, ffn %d",
             (int)shape->width, (int)shape->layers, (int)shape->heads, (int)shape->kv_heads,
             (int)shape->ffn);
    return words;
}

const Family llama_family = {
    .name = "llama",
    .gguf_name = "llama",
    .hf = {"llama", "LlamaForCausalLM", ABSENT_KEYS, .built_in = true, .heads_divide_width = true},
    .fields = FIELDS,
    .field_count = COUNT_OF(FIELDS),
    .shape_keys = "model.width, layers, heads and ffn",
    .rate_follows_size = true,
    .derive = derive,
    .check = check,
    .describe_shape = describe_shape,
    .tensors = TENSORS,
    .layer_prefix = "model.layers.",
    .add_layer = add_layer,
    .last_norm = NORM_RMS,
    .reach = REACH_CONTEXT,
    .grows_outliers = true,
    .reference = &llama_reference,
};
