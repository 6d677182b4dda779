// Everything that sets one architecture apart. Each has a file that fills in this table; the rest
// of the program asks the table, and never which architecture it is.
#pragma once

#include "gpt/shape/parameters.h"
#include "ops/attention.h"
#include "ops/rows.h"

typedef struct LayerKind LayerKind;           // gpt/internal.h
typedef struct ModelPlan ModelPlan;           // gpt/model.h
typedef struct ReferenceModel ReferenceModel; // gpt/reference/frame.h

// How far back a token sees.
typedef enum {
    REACH_WINDOW,  // as far as its shape says
    REACH_CONTEXT, // as far as model.context says
    REACH_ALL,     // through a state of fixed size
} Reach;

// A matmul, by the names that parameters have within their layer.
typedef struct {
    const char *first;
    int64_t parameter_count; // `first` and those after it are multiplied as one
    const char *gain, *bias; // of the norm before it; NULL for none. A bias makes it a LayerNorm.
    bool recurrent;          // it is a recurrence's, and runs in that one's arithmetic
} LinearName;

typedef struct {
    const char *name;
    const char *shape_keys; // the settings that give its shape, for messages

    // The shape that a choice gives, all but its vocabulary, with defaults for what is left open.
    // Refuses an impossible one, and names the nearest good values.
    Status (*resolve_shape)(const ShapeChoice *choice, ModelShape *shape);
    // The inverse. It sets only the fields that apply.
    Status (*spell_shape)(const ModelShape *shape, ShapeChoice *choice);
    DimsText (*describe_shape)(const ModelShape *shape); // for people

    // Lists the parameters in order: the embedding, each layer's, and the rest.
    void (*add_parameters)(ParameterList *list, const ModelShape *shape);

    Reach reach;
    bool unit_weights;   // weights are of about unit size, and products are divided by sqrt(in)
    bool takes_dropout;  // its embedding has a row for a dropped token, and its norms have no gain
    bool grows_outliers; // training makes a few channels of its matmuls' inputs far the largest
    bool group_norms;    // norms take GROUP_WIDTH values at a time, not the whole row

    const LayerKind *layers;
    const LinearName *linears; // of each layer
    int64_t linear_count;
    LinearName head; // only its norm's names
    const ReferenceModel *reference;

    // The rest describes a decoder's layers.
    bool gated; // heads are normalised, and a fourth kind of them gates the attention's output
    ActivationKind activation;
    AttentionShape (*attention)(const ModelPlan *plan, int64_t layer); // only its options
} Family;

extern const Family tscale_family, llama_family, elman_family;

static inline const Family *family_of(Arch arch) {
    static const Family *const all[] = {
        [ARCH_TSCALE] = &tscale_family,
        [ARCH_LLAMA] = &llama_family,
        [ARCH_ELMAN] = &elman_family,
    };
    return all[arch];
}

static inline bool is_recurrent(Arch arch) {
    return family_of(arch)->reach == REACH_ALL;
}

// Such as "tscale e256h2d4w128".
static inline DimsText shape_description(const ModelShape *shape) {
    return family_of(shape->arch)->describe_shape(shape);
}
