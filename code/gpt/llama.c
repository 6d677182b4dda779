// The llama architecture: LlamaForCausalLM of Hugging Face transformers.
#include "gpt/internal.h"

#include "base/size.h"

static const LinearName LINEARS[DECODER_LINEARS] = {
    [DECODER_HEADS] = {"self_attn.q_proj.weight", 3, "input_layernorm.weight"}, // with k and v
    [DECODER_MIX] = {"self_attn.o_proj.weight", 1, NULL},
    [DECODER_EXPAND] = {"mlp.gate_proj.weight", 2, "post_attention_layernorm.weight"}, // with up
    [DECODER_CONTRACT] = {"mlp.down_proj.weight", 1, NULL},
};

static AttentionShape attention(const ModelPlan *plan, int64_t layer) {
    (void)layer;
    return (AttentionShape){
        .window = max_i64(plan->length, plan->context),
        .sees_self = true,
        .scale = 1 / sqrtf((float)plan->shape.head_width),
    };
}

const Architecture llama_architecture = {
    .layers = &decoder_layers,
    .linears = LINEARS,
    .linear_count = DECODER_LINEARS,
    .last_gain = "model.norm.weight",
    .activation = ACTIVATION_SWIGLU,
    .attention = attention,
};
