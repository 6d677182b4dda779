#include "gpt/shape/structure.h"

#include "base/memory.h"
#include "gpt/shape/family.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

// NULL while it only counts.
static Parameter *add_parameter(Structure *structure, Role role, int64_t rows, int64_t cols) {
    ParameterList *list = &structure->parameters;
    list->count++;
    if (list->items == NULL) {
        return NULL;
    }
    const Family *family = structure->shape.family;
    Parameter *added = &list->items[list->count - 1];
    *added = (Parameter){
        .index = list->count - 1,
        .role = role,
        .spec = family->tensors[role],
        .rows = rows,
        .cols = cols,
        .layer = structure->layer,
        .row_per_token = role == ROLE_EMBEDDING || role == ROLE_HEAD,
        .trained = role != ROLE_HEAD_BIAS,
    };
    assert(added->spec.name != NULL && "the family's table of tensors lacks this role");
    if (added->layer == NO_LAYER) {
        snprintf(added->name, sizeof added->name, "%s", added->spec.name);
    } else {
        snprintf(added->name, sizeof added->name, "%s%" PRId64 ".%s", family->layer_prefix,
                 added->layer, added->spec.name);
    }
    return added;
}

static const Parameter *add_vector(Structure *structure, Role role, int64_t cols) {
    Parameter *added = add_parameter(structure, role, 1, cols);
    if (added != NULL) {
        added->is_vector = true;
    }
    return added;
}

void structure_add_vector(Structure *structure, Role role, int64_t cols) {
    add_vector(structure, role, cols);
}

static NormSpec add_norm(Structure *structure, NormKind kind, Role gain) {
    NormSpec norm = {.kind = kind};
    norm.gain = kind != NORM_GROUPS ? add_vector(structure, gain, structure->shape.width) : NULL;
    norm.bias = kind == NORM_LAYER ? add_vector(structure, gain + 1, structure->shape.width) : NULL;
    return norm;
}

void structure_add_block(Structure *structure, const BlockKind *kind, NormKind norm, Role gain,
                         const void *options, size_t option_bytes) {
    Block block = {.kind = kind,
                   .layer = structure->layer,
                   .norm = add_norm(structure, norm, gain),
                   .first_matmul = structure->parameters.matmul_count};
    assert(option_bytes <= sizeof block.options);
    memcpy(block.options, options, option_bytes);
    structure->block_count++;
    if (structure->blocks != NULL) {
        structure->blocks[structure->block_count - 1] = block;
    }
}

static void begin_matmul(ParameterList *list, const Parameter *first) {
    list->matmul_count++;
    if (first != NULL) {
        list->matmuls[list->matmul_count - 1] = (Stack){first, 1, first->rows};
    }
}

void structure_add_matmul(Structure *structure, Role role, int64_t rows, int64_t cols) {
    begin_matmul(&structure->parameters, add_parameter(structure, role, rows, cols));
    if (structure->blocks != NULL) {
        structure->blocks[structure->block_count - 1].last_matmul =
            structure->parameters.matmul_count - 1;
    }
}

void structure_stack(Structure *structure, Role role, int64_t rows, int64_t cols) {
    if (add_parameter(structure, role, rows, cols) != NULL) {
        Stack *stack = &structure->parameters.matmuls[structure->parameters.matmul_count - 1];
        stack->parameter_count++;
        stack->rows += rows;
    }
}

static void build(Structure *structure) {
    const ModelShape *shape = &structure->shape;
    const Family *family = shape->family;
    ParameterList *list = &structure->parameters;
    list->layers = shape->layers;
    structure->layer = NO_LAYER;
    list->embedding = add_parameter(structure, ROLE_EMBEDDING, shape->vocab + family->takes_dropout,
                                    shape->width);
    for (structure->layer = 0; structure->layer < shape->layers; structure->layer++) {
        family->add_layer(structure, shape, structure->layer);
    }
    structure->layer = NO_LAYER;
    structure->last_norm = add_norm(structure, family->last_norm, ROLE_LAST_GAIN);
    list->head = shape->tied ? list->embedding
                             : add_parameter(structure, ROLE_HEAD, shape->vocab, shape->width);
    begin_matmul(list, list->head);
    if (family->tensors[ROLE_HEAD_BIAS].name != NULL) {
        list->head_bias = add_vector(structure, ROLE_HEAD_BIAS, shape->vocab);
    }
}

Status structure_create(const ModelShape *shape, Structure *structure) {
    Structure counted = *structure = (Structure){.shape = *shape};
    build(&counted);
    TRY(ALLOCATE(&structure->parameters.items, counted.parameters.count));
    TRY(ALLOCATE(&structure->parameters.matmuls, counted.parameters.matmul_count));
    TRY(ALLOCATE(&structure->blocks, counted.block_count));
    build(structure);
    parameters_place(&structure->parameters);
    return STATUS_OK;
}

void structure_destroy(Structure *structure) {
    parameters_destroy(&structure->parameters);
    free(structure->blocks);
    *structure = (Structure){0};
}
