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

// How Hugging Face's transformers knows a family.
typedef struct {
    const char *model_type, *class_name;
    const char *const *absent_keys; // options that octet lacks; the last is NULL
    bool built_in;           // transformers has the class, so others than octet make such models
    bool heads_divide_width; // or else transformers refuses the model
    const char *module_file, *config_class, *source; // of the Python that exports carry, if any
} HfNames;

struct Family {
    const char *name;
    const char *gguf_name; // NULL if llama.cpp cannot run it
    HfNames hf;

    const Field *fields;
    int64_t field_count;
    const char *default_dims; // NULL unless model.dims gives its sizes
    const char *shape_keys;   // the settings that give its shape, for messages
    bool rate_follows_size;   // run/sizing.c's learning rates suit it

    void (*derive)(ModelShape *shape);        // the defaults that follow from other fields
    Status (*check)(const ModelShape *shape); // what the table cannot say; may be NULL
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
};

#define EACH_FIELD(field, family)                                                                  \
    for (const Field *(field) = (family)->fields;                                                  \
         (field) < (family)->fields + (family)->field_count; (field)++)

extern const Family *const FAMILIES[]; // the first is the default, and the last NULL

static inline bool is_recurrent(const Family *family) {
    return family->reach == REACH_ALL;
}

static inline bool transformers_refuses_heads(const ModelShape *shape) {
    return shape->family->hf.heads_divide_width && shape->width % shape->heads != 0;
}

// Such as "tscale e256h2d4w128".
static inline DimsText shape_description(const ModelShape *shape) {
    return shape->family->describe_shape(shape);
}
