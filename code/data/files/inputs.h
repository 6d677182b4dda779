// Turns what the user named into a list of files, in an order that depends only on their names.
// A file is listed once, however many names reach it.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

// Files, folders or globs; "-" is JSONL on standard input.
typedef struct {
    const char *const *items;
    int64_t count;
} Paths;

typedef enum {
    INPUT_DOCUMENTS, // text or rows, perhaps compressed
    INPUT_SHARD,
    INPUT_BIN, // tokens from llm.c, or without a header
} InputKind;

typedef struct {
    char *path;
    InputKind kind;
    int64_t size;           // bytes; -1 for a pipe
    uint64_t device, inode; // 0 for a pipe
    bool is_named;          // by itself, and not only by a folder or a glob
    bool is_left_out;       // until inputs_remove_left_out
} Input;

// Start from {0}.
typedef struct {
    Input *items;
    int64_t count, capacity;
    bool quiet; // about the files that are left out
} InputList;

// Folders are read to any depth, without their hidden files, and neither they nor globs take what
// a run wrote. Where a folder holds token files, they alone are taken, unless `documents_only` asks
// for the opposite. Free the list even if this fails.
Status inputs_find(Paths paths, bool documents_only, InputList *list);
void inputs_free(InputList *list);

// Marks as left out the files of `list` that `earlier` has; if it is `list`, their later places.
Status inputs_mark_repeats(InputList *earlier, InputList *list);
void inputs_remove_left_out(InputList *list);

// How many of the first inputs are documents in files, which unlike pipes can be read twice.
static inline int64_t inputs_rereadable(const Input *inputs, int64_t count) {
    int64_t leading = 0;
    while (leading < count && inputs[leading].kind == INPUT_DOCUMENTS &&
           inputs[leading].size >= 0) {
        leading++;
    }
    return leading;
}

static inline bool is_standard_input(const char *path) {
    return path[0] == '-' && path[1] == '\0';
}
