#include "store/hf_folder.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "data/text.h"
#include "store/safetensors.h"

#include <stdio.h>
#include <xxhash.h>

enum { MOST_JSON_BYTES = 16 << 20, CHUNK_VALUES = 1 << 16 };

typedef struct {
    const char *name;
    Safetensors *file;
} WeightFile;

// Where a parameter's values lie.
typedef struct {
    const StoredTensor *values;
    const StoredTensor *scales; // NULL unless the values are 8-bit
} Source;

struct HfFolder {
    char *path;
    json_t *config_json;
    json_t *index; // NULL for a single file of weights
    HfConfig config;
    ParameterList parameters;
    Source *sources; // one for each parameter
    WeightFile *files;
    int64_t file_count, file_capacity;
};

bool hf_folder_exists(const char *path) {
    return folder_holds(path, HF_CONFIG);
}

static Status read_json(const HfFolder *folder, const char *name, json_t **object) {
    char *path;
    TRY(path_join(folder->path, name, &path));
    const Status status = json_read_object(path, MOST_JSON_BYTES, object);
    free(path);
    return status;
}

// Passes on the outcome of reading one of the folder's files, with its name before any error.
static Status in_file(const HfFolder *folder, const char *name, Status status) {
    if (status != STATUS_OK) {
        error_prefix("%s%s%s", folder->path, path_has_suffix(folder->path, "/") ? "" : "/", name);
    }
    return status;
}

static Status read_configs(HfFolder *folder) {
    TRY(read_json(folder, HF_CONFIG, &folder->config_json));
    TRY(in_file(folder, HF_CONFIG, hf_config_read(folder->config_json, &folder->config)));
    if (!folder_holds(folder->path, HF_GENERATION_CONFIG)) {
        return STATUS_OK;
    }
    json_t *generation;
    TRY(read_json(folder, HF_GENERATION_CONFIG, &generation));
    const Status status = hf_config_read_ends(generation, &folder->config);
    json_decref(generation);
    return in_file(folder, HF_GENERATION_CONFIG, status);
}

static Status read_index(HfFolder *folder) {
    if (folder_holds(folder->path, HF_WEIGHTS)) {
        return STATUS_OK;
    }
    if (!folder_holds(folder->path, HF_WEIGHTS_INDEX)) {
        return BAD_INPUT("%s has neither " HF_WEIGHTS " nor " HF_WEIGHTS_INDEX
                         "; octet reads only safetensors weights",
                         folder->path);
    }
    return read_json(folder, HF_WEIGHTS_INDEX, &folder->index);
}

// A name from the index must be a bare one, so that it cannot lead out of the folder. The folder's
// own links are followed: a snapshot in Hugging Face's cache is made of them.
static Status name_of_file(const HfFolder *folder, const char *tensor, const char **name) {
    if (folder->index == NULL) {
        *name = HF_WEIGHTS;
        return STATUS_OK;
    }
    const json_t *files = json_object_get(folder->index, "weight_map");
    *name = json_text_at(files, tensor);
    if (*name == NULL) {
        return BAD_INPUT("weight_map has no file for the tensor %s", tensor);
    }
    if (strchr(*name, '/') != NULL || !path_has_suffix(*name, ".safetensors")) {
        return BAD_INPUT("\"%s\" is not the name of a safetensors file in this folder", *name);
    }
    return STATUS_OK;
}

// Opens the file that should hold a tensor, unless it is open already.
static Status file_of(HfFolder *folder, const char *tensor, const Safetensors **file) {
    const char *name;
    TRY(in_file(folder, HF_WEIGHTS_INDEX, name_of_file(folder, tensor, &name)));
    for (int64_t i = 0; i < folder->file_count; i++) {
        if (strcmp(folder->files[i].name, name) == 0) {
            *file = folder->files[i].file;
            return STATUS_OK;
        }
    }
    TRY(RESERVE(&folder->files, &folder->file_capacity, folder->file_count + 1));
    char *path;
    TRY(path_join(folder->path, name, &path));
    Safetensors *opened;
    const Status status = safetensors_open(path, &opened);
    free(path);
    TRY(status);
    folder->files[folder->file_count++] = (WeightFile){name, opened};
    *file = opened;
    return STATUS_OK;
}

static Status find_source(HfFolder *folder, const char *name, const Parameter *parameter,
                          Source *source) {
    const Safetensors *file;
    TRY(file_of(folder, name, &file));
    TRY(safetensors_find_shaped(file, name, parameter->is_vector ? 0 : parameter->rows,
                                parameter->cols, &source->values));
    if (source->values->format == FORMAT_INT32) {
        return BAD_INPUT("%s: tensor %s holds integers, not weights", folder->path, name);
    }
    if (!format_is_scaled(source->values->format)) {
        return STATUS_OK;
    }
    char scales[sizeof parameter->name + sizeof HF_SCALE_SUFFIX];
    snprintf(scales, sizeof scales, "%s" HF_SCALE_SUFFIX, name);
    TRY(file_of(folder, scales, &file));
    return safetensors_find_shaped(file, scales, parameter->rows, 1, &source->scales);
}

static bool has_tensor(HfFolder *folder, const char *name) {
    const Safetensors *file;
    const StoredTensor *tensor;
    return file_of(folder, name, &file) == STATUS_OK &&
           safetensors_find(file, name, &tensor) == STATUS_OK;
}

// Of two tied tensors only one is stored, and some writers choose the output layer.
static const char *stored_name(HfFolder *folder, const Parameter *parameter) {
    static const char HEAD[] = "lm_head.weight";
    const bool tied = folder->config.shape.tied && parameter == folder->parameters.embedding;
    return tied && !has_tensor(folder, parameter->name) && has_tensor(folder, HEAD)
               ? HEAD
               : parameter->name;
}

static Status open_folder(const char *path, HfFolder *folder) {
    TRY(text_format(&folder->path, "%s", path));
    TRY(read_configs(folder));
    TRY(read_index(folder));
    TRY(parameters_create(&folder->config.shape, &folder->parameters));
    TRY(ALLOCATE(&folder->sources, folder->parameters.count));
    for (int64_t i = 0; i < folder->parameters.count; i++) {
        const Parameter *parameter = &folder->parameters.items[i];
        TRY(find_source(folder, stored_name(folder, parameter), parameter, &folder->sources[i]));
    }
    return STATUS_OK;
}

Status hf_folder_open(const char *path, HfFolder **folder) {
    TRY(ALLOCATE(folder, 1));
    const Status status = open_folder(path, *folder);
    if (status != STATUS_OK) {
        hf_folder_close(*folder);
        *folder = NULL;
    }
    return status;
}

void hf_folder_close(HfFolder *folder) {
    if (folder == NULL) {
        return;
    }
    for (int64_t i = 0; i < folder->file_count; i++) {
        safetensors_close(folder->files[i].file);
    }
    free(folder->files);
    free(folder->sources);
    parameters_destroy(&folder->parameters);
    json_decref(folder->index);
    json_decref(folder->config_json);
    free(folder->path);
    free(folder);
}

const HfConfig *hf_folder_config(const HfFolder *folder) {
    return &folder->config;
}

Format hf_folder_format(const HfFolder *folder) {
    const Parameter *parameters = folder->parameters.items;
    int64_t i = 0;
    while (parameters[i].layer == NO_LAYER || parameters[i].is_vector) {
        i++;
    }
    return folder->sources[i].values->format;
}

// Reads whole rows, and returns their largest magnitude, which is not finite if a value is not.
static float read_rows(const Source *source, int64_t first, int64_t rows, int64_t cols,
                       float *values) {
    stored_tensor_read(source->values, first * cols, rows * cols, values);
    float peak = 0;
    for (int64_t row = 0; row < rows; row++) {
        float scale = 1;
        if (source->scales != NULL) {
            stored_tensor_read(source->scales, first + row, 1, &scale);
        }
        for (int64_t i = row * cols; i < (row + 1) * cols; i++) {
            values[i] *= scale;
            peak = peak_with(peak, values[i]);
        }
    }
    return peak;
}

Status hf_folder_load(const HfFolder *folder, int64_t index, Backend *backend, float *place) {
    const Parameter *parameter = &folder->parameters.items[index];
    const Source *source = &folder->sources[index];
    const int64_t cols = parameter->cols;
    const int64_t chunk_rows = ceil_div(CHUNK_VALUES, cols);
    float *chunk;
    TRY(ALLOCATE(&chunk, chunk_rows * cols));
    float peak = 0;
    for (int64_t first = 0; first < parameter->rows; first += chunk_rows) {
        const int64_t rows = min_i64(chunk_rows, parameter->rows - first);
        float *target = place + first * cols;
        peak = peak_with(peak, read_rows(source, first, rows, cols, backend ? chunk : target));
        if (backend != NULL) {
            backend->ops->upload(backend, target, chunk, (size_t)(rows * cols) * sizeof *chunk);
        }
    }
    free(chunk);
    return is_finite(peak) ? STATUS_OK
                           : BAD_INPUT("%s: tensor %s holds values that are not finite",
                                       folder->path, source->values->name);
}

static uint64_t hash_tensor(const StoredTensor *tensor, uint64_t seed) {
    const size_t bytes = (size_t)(tensor->count * format_bytes(tensor->format));
    return XXH3_64bits_withSeed(tensor->data, bytes, seed + tensor->format);
}

uint64_t hf_folder_fingerprint(const HfFolder *folder) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < folder->parameters.count; i++) {
        const Source *source = &folder->sources[i];
        hash = hash_tensor(source->values, hash);
        hash = source->scales != NULL ? hash_tensor(source->scales, hash) : hash;
    }
    return hash;
}
