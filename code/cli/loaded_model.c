#include "cli/loaded_model.h"

#include "base/memory.h"
#include "train/plan.h"

#include <inttypes.h>

Status loaded_model_run(Invocation *call, Status (*use)(LoadedModel *loaded, Invocation *call)) {
    LoadedModel loaded = {0};
    Status status = saved_model_open(call->operands[0], call->overrides, &loaded.saved);
    if (status == STATUS_OK) {
        const DeviceChoice device = settings_device(&loaded.saved.settings);
        status = device_open(&device, &loaded.backend);
    }
    if (status == STATUS_OK) {
        status = use(&loaded, call);
    }
    model_destroy(loaded.model);
    backend_close(loaded.backend);
    saved_model_close(&loaded.saved);
    return status;
}

Status loaded_model_place(LoadedModel *loaded, int64_t sequences, int64_t length) {
    Backend *backend = loaded->backend;
    SavedModel *saved = &loaded->saved;
    ModelPlan plan = {.shape = saved->shape, .sequences = sequences, .length = length};
    TRY(backend_resolve_precision(backend, &saved->settings.precision, &plan.precision));
    size_t bytes;
    TRY(model_bytes(backend, &plan, &bytes));
    const size_t free_bytes = backend->ops->free_bytes(backend);
    if (bytes > free_bytes) {
        return BAD_INPUT("the model needs %s of memory at a length of %" PRId64
                         ", and %s has %s free; choose a shorter length or another run.device",
                         readable_bytes(bytes).text, length, backend->description,
                         readable_bytes(free_bytes).text);
    }
    log_model(backend, &plan, saved->parameters.trained);
    TRY(model_create(backend, &plan, &loaded->model));
    return saved_model_upload(saved, backend, loaded->model);
}
