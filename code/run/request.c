#include "run/request.h"

#include "base/disk.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "settings/config.h"
#include "settings/table.h"

#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

#define COMMENT_START "# request: "

enum { RECORD_VERSION = 1, SAMPLE_BLOCKS = 256, BLOCK_BYTES = 16 << 10 };

// So that a project may move with its runs.
static Status append_portable(Buffer *text, const char *path) {
    char real[PATH_MAX];
    char working[PATH_MAX];
    path = realpath(path, real) != NULL ? real : path;
    const size_t length = getcwd(working, sizeof working) != NULL ? strlen(working) : 0;
    const bool inside = length > 0 && strncmp(path, working, length) == 0 && path[length] == '/';
    return buffer_append(text, text_of(inside ? path + length + 1 : path));
}

static Status put_paths(json_t *object, const char *key, const char *const *paths, int64_t count) {
    Buffer text = {0};
    Status status = STATUS_OK;
    for (int64_t i = 0; i < count && status == STATUS_OK; i++) {
        status = buffer_append(&text, text_of(i > 0 ? ", " : ""));
        status = status == STATUS_OK ? append_portable(&text, paths[i]) : status;
    }
    if (status == STATUS_OK) {
        status = json_put(object, key, json_of_bytes(buffer_text(&text).bytes, text.size));
    }
    free(text.bytes);
    return status;
}

Status request_settings(const Settings *settings, json_t **object) {
    TRY(config_to_json(settings, object));
    for (const Setting *setting = SETTINGS; setting->key != NULL; setting++) {
        const void *field = (const char *)settings + setting->offset;
        if (setting->kind == SETTING_INPUTS) {
            const PathList *list = field;
            TRY(put_paths(*object, setting->key, (const char *const *)list->items, list->count));
        } else if (setting->kind == SETTING_INPUT && *(const char *const *)field != NULL) {
            TRY(put_paths(*object, setting->key, field, 1));
        }
    }
    return STATUS_OK;
}

// The sizes of all files, and blocks from all over them. 0 for a pipe, which cannot be read twice.
static Status hash_inputs(const InputList *inputs, uint64_t *hash) {
    const int64_t files_apart = ceil_div(inputs->count, SAMPLE_BLOCKS);
    const int64_t most_blocks = max_i64(SAMPLE_BLOCKS / max_i64(inputs->count, 1), 1);
    for (int64_t i = 0; i < inputs->count; i++) {
        const Input *input = &inputs->items[i];
        if (input->size < 0) {
            *hash = 0;
            return STATUS_OK;
        }
        *hash = hash_number((uint64_t)input->size, *hash);
        const int64_t blocks = ceil_div(input->size, BLOCK_BYTES);
        const int64_t taken = i % files_apart == 0 ? min_i64(blocks, most_blocks) : 0;
        for (int64_t block = 0; block < taken; block++) {
            char bytes[BLOCK_BYTES];
            const int64_t offset = block * (blocks - 1) / max_i64(taken - 1, 1) * BLOCK_BYTES;
            const size_t size = (size_t)min_i64(BLOCK_BYTES, input->size - offset);
            TRY(disk_read_path(input->path, offset, size, bytes));
            *hash = hash_bytes(bytes, size, *hash);
        }
    }
    return STATUS_OK;
}

// Data that cannot be read has no sample, and is refused when it is opened.
static Status put_data_sample(json_t *record, const Settings *settings) {
    InputList inputs = {.quiet = true};
    uint64_t hash = 0;
    Status status = inputs_find(settings_data(settings, NULL).train, false, &inputs);
    if (status == STATUS_OK) {
        status = hash_inputs(&inputs, &hash);
    }
    inputs_free(&inputs);
    if (status == STATUS_OK && hash != 0) {
        return json_put(record, REQUEST_DATA_SAMPLE, json_sprintf("%016" PRIx64, hash));
    }
    return status == STATUS_FAILED ? status : STATUS_OK;
}

static Status fill_record(const RunRequest *request, const Settings *settings, json_t *values,
                          json_t *record) {
    TRY(json_put(record, "version", json_integer(RECORD_VERSION)));
    if (request->config != NULL) {
        TRY(put_paths(record, REQUEST_CONFIG, &request->config, 1));
    }
    TRY(json_put(record, REQUEST_DATA, json_incref(json_object_get(values, "data.train"))));
    TRY(put_data_sample(record, settings));
    TRY(json_put(record, REQUEST_IS_JOB, json_boolean(request->resume)));
    TRY(json_put(record, REQUEST_ARGUMENTS, json_object()));
    TRY(json_put(record, REQUEST_CHOSEN, json_object()));
    for (const Setting *setting = SETTINGS; setting->key != NULL; setting++) {
        const char *key = setting->key;
        const bool is_argument =
            (request->overrides != NULL && overrides_hold(request->overrides, key)) ||
            (request->names_data && strcmp(key, "data.train") == 0);
        const bool is_chosen = strcmp(setting->fallback, "auto") == 0 &&
                               strcmp(json_text_at(values, key), "auto") != 0;
        if (is_argument || (is_chosen && setting->scope != SCOPE_LOCAL)) {
            TRY(json_put(json_object_get(record, is_argument ? REQUEST_ARGUMENTS : REQUEST_CHOSEN),
                         key, json_incref(json_object_get(values, key))));
        }
    }
    return STATUS_OK;
}

Status request_record(const RunRequest *request, const Settings *settings, json_t **record) {
    *record = json_object();
    json_t *values;
    Status status = request_settings(settings, &values);
    if (status == STATUS_OK) {
        status = fill_record(request, settings, values, *record);
    }
    json_decref(values);
    return status;
}

Status request_keep_source(const json_t *earlier, json_t *record) {
    static const char *const kept[] = {REQUEST_CONFIG, REQUEST_CHOSEN};
    for (int64_t i = 0; i < COUNT_OF(kept); i++) {
        json_t *value = json_object_get(earlier, kept[i]);
        if (value != NULL) {
            TRY(json_put(record, kept[i], json_incref(value)));
        } else {
            json_object_del(record, kept[i]);
        }
    }
    const char *key;
    json_t *value;
    json_object_foreach(json_object_get(earlier, REQUEST_ARGUMENTS), key, value) {
        if (request_argument(record, key) == NULL && strncmp(key, "run.", strlen("run.")) != 0) {
            TRY(json_put(json_object_get(record, REQUEST_ARGUMENTS), key, json_incref(value)));
        }
    }
    return STATUS_OK;
}

Status request_comment(const json_t *record, char **line) {
    char *text;
    TRY(json_line(record, JSON_ENSURE_ASCII, &text));
    const Status status = text_format(line, COMMENT_START "%s", text);
    free(text);
    return status;
}

Status request_read(const char *config, json_t **record) {
    static const char START[] = "\n" COMMENT_START;
    *record = NULL;
    MappedFile file;
    Status status = file_map_within(config, MOST_CONFIG_BYTES, &file);
    const char *start = file.size > 0 ? memmem(file.bytes, file.size, START, strlen(START)) : NULL;
    const char *end = NULL;
    if (start != NULL) {
        start += strlen(START);
        end = memchr(start, '\n', (size_t)(file.bytes + file.size - start));
    }
    if (end != NULL) {
        status = json_parse_object(start, (size_t)(end - start), config, record);
    }
    file_unmap(&file);
    return status == STATUS_FAILED ? status : STATUS_OK;
}
