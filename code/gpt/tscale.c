// The tscale architecture: a decoder in which every matmul's input is normalised or bounded.
#include "gpt/internal.h"

#include "base/size.h"

static const LinearName LINEARS[DECODER_LINEARS] = {
    [DECODER_HEADS] = {.first = "q", .parameter_count = 4}, // with k, v and gate
    [DECODER_MIX] = {.first = "combine", .parameter_count = 1},
    [DECODER_EXPAND] = {.first = "expand", .parameter_count = 1},
    [DECODER_CONTRACT] = {.first = "contract", .parameter_count = 1},
};

// The first sixth of the layers look only at the previous token. The rest alternate between a short
// window that favours recent tokens and the full one.
static AttentionShape attention(const ModelPlan *plan, int64_t layer) {
    const ModelShape *shape = &plan->shape;
    AttentionShape options = {
        .window = shape->window,
        .null_slot = true,
        .scale = 0.5F / sqrtf(GROUP_WIDTH),
    };
    if (shape->layers == 1) {
        options.slope = 0.1F;
    } else if (layer < 2 * max_i64(1, shape->layers / 12)) {
        options.window = 1;
    } else if (layer % 2 == 0) {
        options.window = min_i64(64, shape->window);
        options.slope = 0.5F;
    }
    return options;
}

const Architecture tscale_architecture = {
    .layers = &decoder_layers,
    .linears = LINEARS,
    .linear_count = DECODER_LINEARS,
    .scaled_products = true,
    .group_norms = true,
    .gated = true,
    .activation = ACTIVATION_NORM_RELU,
    .attention = attention,
};
