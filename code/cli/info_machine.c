#include "base/json.h"
#include "base/size.h"
#include "cli/examples.h"
#include "cli/info.h"
#include "device/device.h"
#include "dist/job/job.h"

enum { MOST_GPUS = 16 };

static const Format FORMATS[] = {FORMAT_INT8, FORMAT_E4M3, FORMAT_FP16, FORMAT_BF16, FORMAT_FP32};

static bool can_run(const Backend *backend, Format matmul, Format attention) {
    PrecisionChoice choice = precision_choice((int)matmul, (int)attention);
    Precision precision;
    return backend_resolve_precision(backend, &choice, &precision) == STATUS_OK;
}

static json_t *format_json(Format format) {
    return json_string(arithmetic_name(format));
}

static json_t *describe_device(const char *name, const Backend *backend) {
    json_t *native = json_array();
    json_t *emulated = json_array();
    json_t *attention = json_array();
    for (const Format *format = FORMATS; format < FORMATS + COUNT_OF(FORMATS); format++) {
        if (can_run(backend, *format, FORMAT_FP32)) {
            json_array_append_new(backend->ops->is_native(backend, *format) ? native : emulated,
                                  format_json(*format));
        }
        if (*format != FORMAT_INT8 && can_run(backend, backend->default_matmul, *format)) {
            json_array_append_new(attention, format_json(*format));
        }
    }
    json_t *device = json_object();
    json_object_set_new(device, "device", json_string(name));
    json_object_set_new(device, "description", json_string(backend->description));
    json_object_set_new(device, "free_bytes",
                        json_integer((json_int_t)backend->ops->free_bytes(backend)));
    json_object_set_new(device, "native_matmuls", native);
    json_object_set_new(device, "emulated_matmuls", emulated);
    json_object_set_new(device, "attentions", attention);
    json_object_set_new(device, "default_matmul", format_json(backend->default_matmul));
    json_object_set_new(device, "default_attention", format_json(backend->default_attention));
    return device;
}

static Status add_device(const char *name, json_t *devices) {
    Backend *backend;
    TRY(device_open(&(DeviceChoice){.device = name}, &backend));
    json_array_append_new(devices, describe_device(name, backend));
    backend_close(backend);
    return STATUS_OK;
}

// A card that is too old may come before one that is not, so every index is tried.
static Status add_gpus(Invocation *call, json_t *devices) {
    char reason[256] = "";
    const size_t others = json_array_size(devices);
    for (int index = 0; index < MOST_GPUS; index++) {
        char name[16];
        snprintf(name, sizeof name, "cuda:%d", index);
        if (add_device(name, devices) != STATUS_OK && index == 0) {
            const char *cause = strstr(error_message(), ": "); // after what was asked for
            snprintf(reason, sizeof reason, "%s", cause != NULL ? cause + 2 : error_message());
        }
    }
    return json_array_size(devices) == others ? result_text(call, "no_gpu", reason) : STATUS_OK;
}

static void note_version(void *libraries, const char *name, const char *version) {
    json_object_set_new(libraries, name, json_string(version));
}

static json_t *describe_libraries(void) {
    json_t *libraries = json_object();
    device_list_versions(note_version, libraries);
    if (json_object_size(libraries) > 0) {
        return libraries;
    }
    json_decref(libraries);
    return json_null();
}

Status info_machine(Invocation *call) {
    TRY(result_text(call, "kind", "machine"));
    TRY(result_text(call, "version", OCTET_VERSION));
    TRY(result_set(call, "mpi", json_boolean(job_has_mpi())));
    TRY(result_set(call, "gpu_libraries", describe_libraries()));
    TRY(result_set(call, "examples", example_names()));
    json_t *sets = json_array();
    for (int index = 0; device_isa_name(index) != NULL; index++) {
        json_array_append_new(sets, json_string(device_isa_name(index)));
    }
    TRY(result_set(call, "instruction_sets", sets));
    json_t *devices = json_array();
    Status status = add_device("cpu", devices);
    if (status == STATUS_OK) {
        status = add_gpus(call, devices);
    }
    TRY(result_set(call, "devices", devices));
    return status;
}
