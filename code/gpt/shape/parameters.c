#include "gpt/shape/parameters.h"

#include "base/memory.h"
#include "base/size.h"
#include "gpt/shape/family.h"

#include <inttypes.h>
#include <stdio.h>

enum { ALIGNMENT_FLOATS = 64 }; // matrices are a multiple of this, so neighbours can be stacked

static void set_name(const ParameterList *list, Parameter *parameter, int64_t layer,
                     const char *name) {
    if (layer == NO_LAYER) {
        snprintf(parameter->name, sizeof parameter->name, "%s", name);
    } else {
        snprintf(parameter->name, sizeof parameter->name, "%s%" PRId64 ".%s", list->layer_prefix,
                 layer, name);
    }
    parameter->layer = layer;
}

// Only counts while the list has no items.
void parameters_add(ParameterList *list, int64_t layer, const char *name, Parameter parameter) {
    set_name(list, &parameter, layer, name);
    parameter.offset = list->floats;
    if (list->items != NULL) {
        list->items[list->count] = parameter;
    }
    list->count++;
    list->floats += round_up(parameter.rows * parameter.cols, ALIGNMENT_FLOATS);
    list->trained += parameter.trained ? parameter.rows * parameter.cols : 0;
}

Parameter parameter_matrix(int64_t rows, int64_t cols, float initial_scale) {
    return (Parameter){.rows = rows, .cols = cols, .trained = true, .initial_scale = initial_scale};
}

Parameter parameter_table(int64_t rows, int64_t cols, float initial_scale) {
    Parameter table = parameter_matrix(rows, cols, initial_scale);
    table.row_per_token = true;
    return table;
}

Parameter parameter_vector(int64_t cols, float initial_value) {
    return (Parameter){
        .rows = 1, .cols = cols, .is_vector = true, .trained = true, .initial_mean = initial_value};
}

Status parameters_create(const ModelShape *shape, ParameterList *list) {
    const Family *family = shape->family;
    ParameterList counted = {0};
    family->add_parameters(&counted, shape);
    *list = (ParameterList){0};
    TRY(ALLOCATE(&list->items, counted.count));
    family->add_parameters(list, shape);
    list->embedding = list->items;
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        list->head = item->row_per_token ? item : list->head;
    }
    return STATUS_OK;
}

void parameters_destroy(ParameterList *list) {
    free(list->items);
    *list = (ParameterList){0};
}

void parameters_overlay_layers(ParameterList *list) {
    int64_t layer_start = 0;
    int64_t next = 0;
    for (Parameter *item = list->items; item < list->items + list->count; item++) {
        if (item->layer != NO_LAYER && item->layer != item[-1].layer) {
            layer_start = item->layer == 0 ? next : layer_start;
            next = layer_start;
        }
        item->offset = next;
        next += round_up(item->rows * item->cols, ALIGNMENT_FLOATS);
    }
    list->floats = next;
}

const Parameter *parameters_find(const ParameterList *list, int64_t layer, const char *name) {
    Parameter wanted;
    set_name(list, &wanted, layer, name);
    // The layers lie in order after the embedding, so the earlier ones can be leapt over.
    const Parameter *item = list->items;
    const Parameter *end = list->items + list->count;
    for (int64_t leap = list->count / 2; leap > 0; leap /= 2) {
        while (leap < end - item && item[leap].layer != NO_LAYER && item[leap].layer < layer) {
            item += leap;
        }
    }
    for (; item < end; item++) {
        if (item->layer == layer && strcmp(item->name, wanted.name) == 0) {
            return item;
        }
    }
    return NULL;
}
