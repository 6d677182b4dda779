// The llama architecture: LlamaForCausalLM of Hugging Face transformers.
#include "gpt/internal.h"

#include "base/size.h"
#include "gpt/reference/frame.h"

#include <inttypes.h>
#include <stdio.h>

// The first takes k_proj and v_proj with it, and the third up_proj.
static const LinearName LINEARS[DECODER_LINEARS] = {
    [DECODER_HEADS] = {"self_attn.q_proj.weight", 3, .gain = "input_layernorm.weight"},
    [DECODER_MIX] = {"self_attn.o_proj.weight", .parameter_count = 1},
    [DECODER_EXPAND] = {"mlp.gate_proj.weight", 2, .gain = "post_attention_layernorm.weight"},
    [DECODER_CONTRACT] = {"mlp.down_proj.weight", .parameter_count = 1},
};

Status shape_check_llama(const ModelShape *shape) {
    TRY(shape_check_count("width", shape->width, 32, MOST_WIDTH));
    TRY(shape_check_count("ffn", shape->ffn, 32, MOST_FFN));
    TRY(shape_check_count("layers", shape->layers, 1, MOST_LAYERS));
    TRY(shape_check_count("heads", shape->heads, 1, MOST_HEADS));
    TRY(shape_check_count("kv_heads", shape->kv_heads, 1, shape->heads));
    if (shape->heads % shape->kv_heads != 0) {
        return BAD_INPUT("kv_heads is %" PRId64 ", and must divide the %" PRId64 " heads",
                         shape->kv_heads, shape->heads);
    }
    if (shape->head_width != 64 && shape->head_width != 128) {
        return BAD_INPUT("a head must be 64 or 128 wide, not %" PRId64 "; %" PRId64
                         " heads suit a width of %" PRId64 " or %" PRId64,
                         shape->head_width, shape->heads, 64 * shape->heads, 128 * shape->heads);
    }
    if (!(shape->rope_theta >= 1 && shape->norm_epsilon > 0)) {
        return BAD_INPUT("rope_theta must be at least 1, and the norms' epsilon above 0");
    }
    return STATUS_OK;
}

static double number_or_default(double number, double fallback) {
    return number == SHAPE_AUTO ? fallback : number;
}

static Status resolve_shape(const ShapeChoice *choice, ModelShape *shape) {
    const int64_t width = count_or_default(choice->width, 256);
    const int64_t heads =
        count_or_default(choice->heads, ceil_div(width, count_or_default(choice->head_width, 64)));
    const int64_t even_share = choice->heads != SHAPE_AUTO ? width / heads : 64;
    *shape = (ModelShape){
        .arch = ARCH_LLAMA,
        .width = width,
        .layers = count_or_default(choice->layers, 4),
        .heads = heads,
        .kv_heads = count_or_default(choice->kv_heads, heads),
        .head_width = count_or_default(choice->head_width, even_share),
        .ffn = count_or_default(choice->ffn, round_up(8 * width / 3, 64)),
        .rope_theta = number_or_default(choice->rope_theta, 10000),
        .norm_epsilon = number_or_default(choice->norm_epsilon, 1e-5),
        .tied = choice->tied == true,
    };
    if (choice->rope_factor > 0) {
        shape->rope_scaling = (RopeScaling){
            .factor = choice->rope_factor,
            .low_freq_factor = number_or_default(choice->rope_low_freq_factor, 1),
            .high_freq_factor = number_or_default(choice->rope_high_freq_factor, 4),
            .original_max_position_embeddings =
                count_or_default(choice->rope_original_context, 8192),
        };
        if (shape->rope_scaling.high_freq_factor <= shape->rope_scaling.low_freq_factor) {
            return BAD_INPUT("rope_high_freq_factor must be above rope_low_freq_factor");
        }
    }
    return shape_check_llama(shape);
}

static Status spell_shape(const ModelShape *shape, ShapeChoice *choice) {
    const RopeScaling *scaling = &shape->rope_scaling;
    const bool scaled = scaling->factor > 0;
    choice->width = shape->width;
    choice->layers = shape->layers;
    choice->heads = shape->heads;
    choice->kv_heads = shape->kv_heads;
    choice->head_width = shape->head_width;
    choice->ffn = shape->ffn;
    choice->tied = shape->tied;
    choice->norm_epsilon = shape->norm_epsilon;
    choice->rope_theta = shape->rope_theta;
    choice->rope_factor = scaling->factor;
    choice->rope_low_freq_factor = scaled ? scaling->low_freq_factor : SHAPE_AUTO;
    choice->rope_high_freq_factor = scaled ? scaling->high_freq_factor : SHAPE_AUTO;
    choice->rope_original_context = scaled ? scaling->original_max_position_embeddings : SHAPE_AUTO;
    return STATUS_OK;
}

static DimsText describe_shape(const ModelShape *shape) {
    DimsText words;
    snprintf(words.text, sizeof words.text, "llama, width %d, %d layers, %d/%d heads, ffn %d",
             (int)shape->width, (int)shape->layers, (int)shape->heads, (int)shape->kv_heads,
             (int)shape->ffn);
    return words;
}

// The matrices that write to the residual stream start smaller, the more of them there are.
static void add_parameters(ParameterList *list, const ModelShape *shape) {
    const float scale = 0.02F;
    const float residual_scale = scale / sqrtf(2 * (float)shape->layers);
    const int64_t width = shape->width;
    const int64_t queries = shape->heads * shape->head_width;
    const int64_t keys = shape->kv_heads * shape->head_width;
    list->layer_prefix = "model.layers.";
    parameters_add(list, NO_LAYER, "model.embed_tokens.weight",
                   parameter_table(shape->vocab, width, scale));
    for (int64_t layer = 0; layer < shape->layers; layer++) {
        parameters_add(list, layer, "input_layernorm.weight", parameter_vector(width, 1));
        parameters_add(list, layer, "self_attn.q_proj.weight",
                       parameter_matrix(queries, width, scale));
        parameters_add(list, layer, "self_attn.k_proj.weight",
                       parameter_matrix(keys, width, scale));
        parameters_add(list, layer, "self_attn.v_proj.weight",
                       parameter_matrix(keys, width, scale));
        parameters_add(list, layer, "self_attn.o_proj.weight",
                       parameter_matrix(width, queries, residual_scale));
        parameters_add(list, layer, "post_attention_layernorm.weight", parameter_vector(width, 1));
        parameters_add(list, layer, "mlp.gate_proj.weight",
                       parameter_matrix(shape->ffn, width, scale));
        parameters_add(list, layer, "mlp.up_proj.weight",
                       parameter_matrix(shape->ffn, width, scale));
        parameters_add(list, layer, "mlp.down_proj.weight",
                       parameter_matrix(width, shape->ffn, residual_scale));
    }
    parameters_add(list, NO_LAYER, "model.norm.weight", parameter_vector(width, 1));
    if (!shape->tied) {
        parameters_add(list, NO_LAYER, "lm_head.weight",
                       parameter_table(shape->vocab, width, scale));
    }
}

static AttentionShape attention(const ModelPlan *plan, int64_t layer) {
    (void)layer;
    return (AttentionShape){
        .window = max_i64(plan->length, plan->context),
        .sees_self = true,
        .scale = 1 / sqrtf((float)plan->shape.head_width),
    };
}

const Family llama_family = {
    .name = "llama",
    .shape_keys = "model.width, layers, heads and ffn",
    .resolve_shape = resolve_shape,
    .spell_shape = spell_shape,
    .describe_shape = describe_shape,
    .add_parameters = add_parameters,
    .reach = REACH_CONTEXT,
    .grows_outliers = true,
    .layers = &decoder_layers,
    .linears = LINEARS,
    .linear_count = DECODER_LINEARS,
    .head = {.gain = "model.norm.weight"},
    .reference = &llama_reference,
    .activation = ACTIVATION_SWIGLU,
    .attention = attention,
};
