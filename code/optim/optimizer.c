#include "optim/optimizer.h"

#include "base/memory.h"
#include "ops/arena_block.h"

#include <stdio.h>

// One trained parameter's operations.
typedef struct {
    const Parameter *parameter;
    MeasureGradient measure;
    bool owned;
    Update update; // if it is owned
} Slot;

struct Optimizer {
    Backend *backend;
    OptimizerSettings settings;
    OptimizerTarget target;
    Arena arena;

    Slot *slots;
    int64_t slot_count;
    NamedTensors moments; // two for each owned slot
    float *totals;        // [slot_count], in the back end's memory
    StepResult *result;

    int64_t updates;
    double weight_sum; // tscale's n: the sum of the weights of all terms in a second moment
};

// Moments are unpadded, as they are saved.
static Tensor take_moment(Arena *arena, Format format, int64_t rows, int64_t cols) {
    Tensor moment = {.format = format, .rows = rows, .cols = cols, .stride = cols};
    moment.data = arena_take(arena, rows * cols, (size_t)format_bytes(format));
    return moment;
}

// The owner is the rank in whose share of all trained values the parameter's middle lies.
int optimizer_owner(const ParameterList *parameters, int64_t index, int ranks) {
    if (ranks <= 1) {
        return 0;
    }
    int64_t middle = parameters->items[index].rows * parameters->items[index].cols / 2;
    for (const Parameter *item = parameters->items; item < parameters->items + index; item++) {
        middle += item->trained ? item->rows * item->cols : 0;
    }
    return (int)((double)middle / (double)parameters->trained * ranks);
}

// Takes a parameter's memory, and fills in all of its operations that does not point elsewhere.
static Slot take_slot(Optimizer *optimizer, int64_t index) {
    Arena *arena = &optimizer->arena;
    const OptimizerSettings *settings = &optimizer->settings;
    const OptimizerTarget *target = &optimizer->target;
    const Parameter *parameter = &target->parameters->items[index];
    const Format format = (Format)settings->moments;
    const bool adamw = settings->kind == OPTIMIZER_ADAMW;
    Slot slot = {.parameter = parameter};
    slot.measure.row_squares = ARENA_TAKE(arena, float, parameter->rows);
    slot.owned =
        optimizer_owner(target->parameters, index, target->shard.ranks) == target->shard.rank;
    if (!slot.owned) {
        return slot;
    }
    slot.update = (Update){
        .kind = (OptimizerKind)settings->kind,
        .first = take_moment(arena, format, parameter->rows, parameter->cols),
        .per_row = parameter->row_per_token,
        .weight_decay = adamw && parameter->is_vector ? 0 : (float)settings->weight_decay,
    };
    if (adamw) {
        slot.update.second = take_moment(arena, format, parameter->rows, parameter->cols);
    } else {
        slot.update.second_moments =
            ARENA_TAKE(arena, float, parameter->row_per_token ? parameter->rows : 1);
    }
    return slot;
}

// Only counts while there are no slots.
static void lay_out(Optimizer *optimizer) {
    const ParameterList *parameters = optimizer->target.parameters;
    optimizer->slot_count = 0;
    for (int64_t i = 0; i < parameters->count; i++) {
        if (parameters->items[i].trained) {
            const Slot slot = take_slot(optimizer, i);
            if (optimizer->slots != NULL) {
                optimizer->slots[optimizer->slot_count] = slot;
            }
            optimizer->slot_count++;
        }
    }
    optimizer->totals = ARENA_TAKE(&optimizer->arena, float, optimizer->slot_count);
    optimizer->result = ARENA_TAKE(&optimizer->arena, StepResult, 1);
}

size_t optimizer_bytes(const OptimizerSettings *settings, const ParameterList *parameters,
                       RankPlace shard) {
    Optimizer counted = {.settings = *settings,
                         .target = {.parameters = parameters, .shard = shard}};
    lay_out(&counted);
    return counted.arena.used;
}

static void connect_slot(Optimizer *optimizer, int64_t index) {
    const OptimizerTarget *target = &optimizer->target;
    const Parameter *parameter = optimizer->slots[index].parameter;
    MeasureGradient *measure = &optimizer->slots[index].measure;
    Update *update = &optimizer->slots[index].update;
    const int64_t offset = parameter->offset;

    update->weight = tensor_of_floats(target->weights + offset, parameter->rows, parameter->cols);
    update->gradient =
        tensor_of_floats(target->gradients + offset, parameter->rows, parameter->cols);
    measure->gradient = update->gradient;
    measure->step = target->step;
    measure->total = optimizer->totals + index;
    update->squares = update->per_row ? measure->row_squares : measure->total;
    update->dither = (Dither){.step = target->step, .stream = (uint32_t)index};
    update->result = optimizer->result;
}

static void name_moments(const Slot *slot, NamedTensor *moments) {
    const Parameter *parameter = slot->parameter;
    const Update *update = &slot->update;
    moments[0] = (NamedTensor){.tensor = update->first, .is_vector = parameter->is_vector};
    moments[1] = (NamedTensor){.tensor = update->second, .is_vector = parameter->is_vector};
    if (update->kind == OPTIMIZER_TSCALE) {
        const int64_t count = update->per_row ? parameter->rows : 1;
        moments[1].tensor = tensor_of_floats(update->second_moments, 1, count);
        moments[1].is_vector = true;
    }
    snprintf(moments[0].name, sizeof moments[0].name, "first.%s", parameter->name);
    snprintf(moments[1].name, sizeof moments[1].name, "second.%s", parameter->name);
}

static Status allocate(Optimizer *optimizer) {
    const ParameterList *parameters = optimizer->target.parameters;
    TRY(ALLOCATE(&optimizer->slots, parameters->count));
    NamedTensors *moments = &optimizer->moments;
    TRY(ALLOCATE(&moments->items, 2 * parameters->count));
    const size_t bytes = optimizer_bytes(&optimizer->settings, parameters, optimizer->target.shard);
    TRY(arena_allocate(optimizer->backend, bytes, &optimizer->arena));
    lay_out(optimizer);
    for (int64_t i = 0; i < optimizer->slot_count; i++) {
        connect_slot(optimizer, i);
        if (optimizer->slots[i].owned) {
            name_moments(&optimizer->slots[i], moments->items + moments->count);
            moments->count += 2;
        }
    }
    return STATUS_OK;
}

Status optimizer_create(Backend *backend, const OptimizerSettings *settings,
                        const OptimizerTarget *target, Optimizer **optimizer) {
    TRY(ALLOCATE(optimizer, 1));
    **optimizer = (Optimizer){.backend = backend, .settings = *settings, .target = *target};
    const Status status = allocate(*optimizer);
    if (status != STATUS_OK) {
        optimizer_destroy(*optimizer);
        *optimizer = NULL;
    }
    return status;
}

void optimizer_destroy(Optimizer *optimizer) {
    if (optimizer == NULL) {
        return;
    }
    arena_release(optimizer->backend, &optimizer->arena);
    free(optimizer->slots);
    free(optimizer->moments.items);
    free(optimizer);
}

static double tscale_beta(int64_t updates) {
    return 1 - 0.5 / sqrt(1 + (double)updates);
}

static double next_weight_sum(const Optimizer *optimizer) {
    return tscale_beta(optimizer->updates) * optimizer->weight_sum + 1;
}

static void count_update(Optimizer *optimizer) {
    optimizer->weight_sum = next_weight_sum(optimizer);
    optimizer->updates++;
}

UpdateRates optimizer_rates(const Optimizer *optimizer, double lr) {
    const OptimizerSettings *settings = &optimizer->settings;
    if (settings->kind == OPTIMIZER_TSCALE) {
        const float beta = (float)tscale_beta(optimizer->updates);
        return (UpdateRates){.lr = (float)lr,
                             .beta1 = beta,
                             .beta2 = beta,
                             .correction2 = (float)(1 / next_weight_sum(optimizer))};
    }
    const double terms = (double)(optimizer->updates + 1);
    return (UpdateRates){
        .lr = (float)lr,
        .beta1 = (float)settings->beta1,
        .beta2 = (float)settings->beta2,
        .correction1 = (float)(1 / (1 - pow(settings->beta1, terms))),
        .correction2 = (float)(1 / (1 - pow(settings->beta2, terms))),
        .epsilon = (float)settings->epsilon,
    };
}

static void enqueue_norm(Optimizer *optimizer) {
    Backend *backend = optimizer->backend;
    for (int64_t i = 0; i < optimizer->slot_count; i++) {
        backend->ops->measure_gradient(backend, &optimizer->slots[i].measure);
    }
    backend->ops->clip(backend, &(Clip){.totals = optimizer->totals,
                                        .count = optimizer->slot_count,
                                        .limit = (float)optimizer->settings.clip,
                                        .step = optimizer->target.step,
                                        .result = optimizer->result});
}

static void enqueue_updates(Optimizer *optimizer, UpdateWatcher watcher) {
    Backend *backend = optimizer->backend;
    for (int64_t i = 0; i < optimizer->slot_count; i++) {
        if (optimizer->slots[i].owned) {
            backend->ops->update(backend, &optimizer->slots[i].update);
        }
        if (watcher.updated != NULL) {
            watcher.updated(watcher.context, optimizer->slots[i].parameter);
        }
    }
}

static Status read_norm(Optimizer *optimizer, float *gradient_norm) {
    Backend *backend = optimizer->backend;
    StepResult result;
    TRY(backend->ops->download(backend, &result, optimizer->result, sizeof result));
    *gradient_norm = result.gradient_norm;
    return STATUS_OK;
}

void optimizer_enqueue(Optimizer *optimizer, UpdateWatcher watcher) {
    enqueue_norm(optimizer);
    enqueue_updates(optimizer, watcher);
}

Status optimizer_finish(Optimizer *optimizer, float *gradient_norm) {
    TRY(read_norm(optimizer, gradient_norm));
    if (is_finite(*gradient_norm)) {
        count_update(optimizer);
    }
    return STATUS_OK;
}

Status optimizer_measure(Optimizer *optimizer, float *gradient_norm) {
    enqueue_norm(optimizer);
    return read_norm(optimizer, gradient_norm);
}

void optimizer_update(Optimizer *optimizer, UpdateWatcher watcher) {
    enqueue_updates(optimizer, watcher);
    count_update(optimizer);
}

// The backward pass reaches the parameters from last to first.
Status optimizer_find_fault(Optimizer *optimizer, const Parameter **parameter) {
    Backend *backend = optimizer->backend;
    *parameter = NULL;
    for (int64_t i = optimizer->slot_count - 1; i >= 0 && *parameter == NULL; i--) {
        float total;
        TRY(backend->ops->download(backend, &total, optimizer->totals + i, sizeof total));
        *parameter = is_finite(total) ? NULL : optimizer->slots[i].parameter;
    }
    return STATUS_OK;
}

NamedTensors optimizer_tensors(const Optimizer *optimizer) {
    return optimizer->moments;
}

int64_t optimizer_updates(const Optimizer *optimizer) {
    return optimizer->updates;
}

void optimizer_set_updates(Optimizer *optimizer, int64_t updates) {
    optimizer->updates = 0;
    optimizer->weight_sum = 0;
    while (optimizer->updates < updates) {
        count_update(optimizer);
    }
}
