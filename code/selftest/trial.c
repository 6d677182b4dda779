#include "selftest/trial.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"

#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <xxhash.h>

enum { GUARD_BYTES = 1024, FILL = 0xff, NAME_BYTES = 128 };

typedef struct Buffer {
    struct Buffer *next;
    Arena block; // a guard, the data, and another guard
    size_t block_bytes;
    char *data;
    size_t bytes;
    bool is_workspace;
    char *copy; // what the block should hold
} Buffer;

struct TrialMemory {
    Buffer *buffers;
    void **host;
    int64_t host_count, host_capacity;
    bool skipped;
    Status status;
    jmp_buf escape;
};

static void require(Trial *trial, Status status) {
    if (status != STATUS_OK) {
        trial->memory->status = status;
        longjmp(trial->memory->escape, 1);
    }
}

void trial_skip(Trial *trial) {
    trial->memory->skipped = true;
}

void trial_fail(Trial *trial, const char *format, ...) {
    if (trial->failure[0] == '\0') {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(trial->failure, sizeof trial->failure, format, arguments);
        va_end(arguments);
    }
}

uint64_t trial_key(Trial *trial) {
    return random_bits(trial->key, trial->draws++);
}

void *trial_host(Trial *trial, int64_t count, size_t element_bytes) {
    TrialMemory *memory = trial->memory;
    require(trial, RESERVE(&memory->host, &memory->host_capacity, memory->host_count + 1));
    void *block = memory_zeroed(count, element_bytes);
    require(trial, memory_status(block));
    memory->host[memory->host_count++] = block;
    return block;
}

static char *carve(Arena *block, size_t bytes) {
    arena_take(block, GUARD_BYTES, 1);
    char *data = arena_take(block, 1, bytes);
    arena_take(block, GUARD_BYTES, 1);
    return data;
}

void *trial_device(Trial *trial, size_t bytes) {
    Arena counted = {0};
    carve(&counted, bytes);
    Buffer *buffer = trial_host(trial, 1, sizeof *buffer);
    char *copy = memset(trial_host(trial, 1, counted.used), FILL, counted.used);
    void *base;
    require(trial, trial->ops->allocate(trial->backend, counted.used, &base));
    trial->ops->upload(trial->backend, base, copy, counted.used);
    *buffer = (Buffer){.next = trial->memory->buffers,
                       .block = {.base = base},
                       .block_bytes = counted.used,
                       .bytes = bytes,
                       .copy = copy};
    buffer->data = carve(&buffer->block, bytes);
    trial->memory->buffers = buffer;
    return buffer->data;
}

void *trial_workspace(Trial *trial, size_t bytes) {
    void *data = trial_device(trial, bytes);
    trial->memory->buffers->is_workspace = true;
    return data;
}

void *trial_upload(Trial *trial, const void *host, size_t bytes) {
    void *data = trial_device(trial, bytes);
    trial_write(trial, (Region){data, 1, bytes, bytes}, host);
    return data;
}

static size_t span_of(Region region) {
    return (size_t)(region.rows - 1) * region.pitch + region.row_bytes;
}

// The trial's copy of a region; NULL if that is the back end's own memory.
static char *copy_of(const Trial *trial, Region region) {
    for (Buffer *buffer = trial->memory->buffers; buffer != NULL; buffer = buffer->next) {
        const size_t offset = (uintptr_t)region.start - (uintptr_t)buffer->block.base;
        if (offset < buffer->block_bytes && span_of(region) <= buffer->block_bytes - offset) {
            return buffer->copy + offset;
        }
    }
    return NULL;
}

void trial_write(Trial *trial, Region region, const void *host) {
    char *copy = copy_of(trial, region);
    require(trial, copy != NULL ? STATUS_OK : FAILED("the case wrote outside its own memory"));
    for (size_t row = 0; row < (size_t)region.rows; row++) {
        memcpy(copy + row * region.pitch, (const char *)host + row * region.row_bytes,
               region.row_bytes);
    }
    trial->ops->upload(trial->backend, (void *)region.start, copy, span_of(region));
}

const void *trial_read(Trial *trial, Region region) {
    char *host = trial_host(trial, 1, span_of(region));
    require(trial, trial->ops->download(trial->backend, host, region.start, span_of(region)));
    char *copy = copy_of(trial, region);
    for (size_t row = 0; row < (size_t)region.rows; row++) {
        if (copy != NULL) {
            memcpy(copy + row * region.pitch, host + row * region.pitch, region.row_bytes);
        }
        memmove(host + row * region.row_bytes, host + row * region.pitch, region.row_bytes);
    }
    return host;
}

void trial_bind(Trial *trial, Workload workload) {
    workload.widest_row = trial->widest_row;
    void *scratch = trial_workspace(trial, trial->ops->scratch_bytes(trial->backend, &workload));
    require(trial, trial->ops->bind_scratch(trial->backend, &workload, scratch));
}

static void look_for_stray_writes(Trial *trial, Buffer *buffer) {
    arena_reset(&buffer->block);
    char *now = trial_host(trial, 1, buffer->block_bytes);
    require(trial,
            trial->ops->download(trial->backend, now, buffer->block.base, buffer->block_bytes));
    const ptrdiff_t start = buffer->data - buffer->block.base;
    if (buffer->is_workspace) {
        memcpy(now + start, buffer->copy + start, buffer->bytes);
    }
    if (memcmp(now, buffer->copy, buffer->block_bytes) != 0) {
        ptrdiff_t at = 0;
        while (now[at] == buffer->copy[at]) {
            at++;
        }
        trial_fail(trial, "a stray write at byte %td of a %s of %zu bytes", at - start,
                   buffer->is_workspace ? "workspace" : "buffer", buffer->bytes);
    }
}

static void attempt(Trial *trial, TrialBody *body, const void *parameters) {
    if (setjmp(trial->memory->escape) == 0) {
        body(trial, parameters);
        for (Buffer *buffer = trial->memory->buffers; buffer != NULL; buffer = buffer->next) {
            look_for_stray_writes(trial, buffer);
        }
    }
}

static void free_memory(Trial *trial) {
    TrialMemory *memory = trial->memory;
    for (Buffer *buffer = memory->buffers; buffer != NULL; buffer = buffer->next) {
        arena_reset(&buffer->block);
        trial->ops->release(trial->backend, buffer->block.base, buffer->block_bytes);
    }
    for (int64_t i = 0; i < memory->host_count; i++) {
        free(memory->host[i]);
    }
    free((void *)memory->host);
}

static void record(Conformance *suite, const char *name, const Trial *trial) {
    SelftestResult *result = &suite->result;
    const bool skipped = trial->memory->skipped;
    const bool failed = trial->failure[0] != '\0';
    if (failed && result->failed == 0) {
        snprintf(result->first_failure, sizeof result->first_failure, "%s: %s", name,
                 trial->failure);
    }
    result->failed += failed;
    result->skipped += skipped;
    result->passed += !failed && !skipped;
    if (suite->options.quiet) {
        return;
    }
    if (failed) {
        log_line("FAILED  %s: %s", name, trial->failure);
    } else if (suite->options.verbose) {
        log_line("%-7s %s", skipped ? "skipped" : "ok", name);
    } else {
        log_progress("checking %s", name);
    }
}

static bool is_wanted(const char *filter, const char *name) {
    char pattern[NAME_BYTES];
    snprintf(pattern, sizeof pattern, "*%s*", filter != NULL ? filter : "");
    return fnmatch(pattern, name, FNM_CASEFOLD) == 0;
}

void trial_run(Conformance *suite, TrialBody *body, const void *parameters, const char *name, ...) {
    char full_name[NAME_BYTES];
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(full_name, sizeof full_name, name, arguments);
    va_end(arguments);
    if (suite->status != STATUS_OK || !is_wanted(suite->options.filter, full_name)) {
        return;
    }
    TrialMemory memory = {0};
    Trial trial = {.backend = suite->backend,
                   .ops = suite->backend->ops,
                   .key = XXH64(full_name, strlen(full_name), 0),
                   .memory = &memory};
    attempt(&trial, body, parameters);
    suite->status = memory.status;
    if (memory.status == STATUS_OK) {
        record(suite, full_name, &trial);
    } else {
        error_prefix("checking %s", full_name);
    }
    free_memory(&trial);
}
