#include "data/files/inputs.h"

#include "base/disk.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/run_files.h"
#include "data/files/bin.h"
#include "data/files/shard.h"

#include <fts.h>
#include <glob.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <sys/stat.h>

enum { MAX_GLOB_DEPTH = 32 }; // which ends a loop of links under **

void inputs_free(InputList *list) {
    for (int64_t i = 0; i < list->count; i++) {
        free(list->items[i].path);
    }
    free(list->items);
    *list = (InputList){0};
}

// By name, or failing that by the first bytes, so that renamed token files are never read as text.
static Status classify(const char *path, int64_t size, InputKind *kind) {
    char head[16] = {0};
    if (size >= (int64_t)sizeof head) {
        TRY(disk_read_path(path, 0, sizeof head, head));
    }
    const Text start = {head, sizeof head};
    *kind = INPUT_DOCUMENTS;
    if (path_has_suffix(path, SHARD_SUFFIX) || starts_like_shard(start)) {
        *kind = INPUT_SHARD;
    } else if (path_has_suffix(path, ".bin") || starts_like_llmc(start)) {
        *kind = INPUT_BIN;
    } else if (path_has_suffix(path, ".bin.zst")) {
        return BAD_INPUT("%s cannot be read in place; unpack it with `zstd -d`", path);
    }
    if (*kind != INPUT_DOCUMENTS && size < 0) {
        return BAD_INPUT("%s is not a regular file, which a token file must be", path);
    }
    const bool from_tokenize = *kind == INPUT_SHARD || path_has_suffix(path, UNFINISHED_MARK);
    return from_tokenize ? shard_check_finished(path) : STATUS_OK;
}

static Status add_file(InputList *list, const char *path, const struct stat *info) {
    Input input = {.size = -1};
    if (info != NULL && S_ISREG(info->st_mode)) {
        input = (Input){.size = info->st_size, .device = info->st_dev, .inode = info->st_ino};
    }
    TRY(classify(path, input.size, &input.kind));
    TRY(RESERVE(&list->items, &list->capacity, list->count + 1));
    TRY(text_format(&input.path, "%s", path));
    list->items[list->count++] = input;
    return STATUS_OK;
}

static int by_name(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

// What a run writes changes as it goes, and is nobody's data.
static bool belongs_to_a_run(const char *path, bool is_folder) {
    return path_is_run_file(path) || (is_folder && folder_is_only_run(path));
}

// The same for a glob's match, and for the folders on the way to it that wildcards stand for.
static bool lies_in_a_run(const char *match, const char *pattern) {
    size_t named = 0;
    while (pattern[named] != '\0' && pattern[named] == match[named]) {
        named++;
    }
    for (const char *slash = strchr(match + named, '/'); slash != NULL;
         slash = strchr(slash + 1, '/')) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - match), match);
        if (belongs_to_a_run(folder, true)) {
            return true;
        }
    }
    return belongs_to_a_run(match, path_is_folder(match));
}

static Status add_walked(InputList *list, FTS *walk) {
    for (FTSENT *entry = fts_read(walk); entry != NULL; entry = fts_read(walk)) {
        const int info = entry->fts_info;
        if (entry->fts_level > FTS_ROOTLEVEL &&
            (entry->fts_name[0] == '.' || belongs_to_a_run(entry->fts_path, info == FTS_D))) {
            fts_set(walk, entry, FTS_SKIP);
            if (info == FTS_D && !list->quiet && folder_is_only_run(entry->fts_path)) {
                log_line("%s: leaving out this folder of a run", entry->fts_path);
            }
        } else if (info == FTS_F) {
            TRY(add_file(list, entry->fts_path, entry->fts_statp));
        } else if (info == FTS_DNR || info == FTS_ERR || info == FTS_NS || info == FTS_SLNONE) {
            errno = info == FTS_SLNONE ? ENOENT : entry->fts_errno;
            return path_unreadable(entry->fts_path);
        }
    }
    return STATUS_OK;
}

// Prepared data tends to lie beside its source text, scripts and notes.
static void keep_one_sort(InputList *list, int64_t first, const char *folder, bool documents) {
    int64_t wanted = 0;
    for (int64_t i = first; i < list->count; i++) {
        wanted += (list->items[i].kind == INPUT_DOCUMENTS) == documents;
    }
    const int64_t others = list->count - first - wanted;
    if (wanted == 0 || others == 0) {
        return;
    }
    if (!list->quiet) {
        log_line("%s: reading its %lld %s and leaving out %lld other%s", folder, (long long)wanted,
                 documents ? "text file(s)" : "token file(s)", (long long)others,
                 others > 1 ? "s" : "");
    }
    for (int64_t i = first; i < list->count; i++) {
        list->items[i].is_left_out = (list->items[i].kind == INPUT_DOCUMENTS) != documents;
    }
}

static Status add_path(InputList *list, const char *path, bool documents_only) {
    struct stat info;
    if (stat(path, &info) != 0) {
        return path_unreadable(path);
    }
    if (!S_ISDIR(info.st_mode)) {
        return add_file(list, path, &info);
    }
    FTS *walk = fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name);
    if (walk == NULL) {
        return path_unreadable(path);
    }
    const int64_t first = list->count;
    const Status status = add_walked(list, walk);
    fts_close(walk);
    TRY(status);
    keep_one_sort(list, first, path, documents_only);
    return STATUS_OK;
}

static Status add_matches(InputList *list, const char *pattern, bool documents_only) {
    glob_t found;
    const int result = glob(pattern, GLOB_BRACE | GLOB_TILDE, NULL, &found);
    Status status = result == GLOB_NOSPACE ? FAILED("out of memory") : STATUS_OK;
    for (size_t i = 0; result == 0 && status == STATUS_OK && i < found.gl_pathc; i++) {
        if (!lies_in_a_run(found.gl_pathv[i], pattern)) {
            status = add_path(list, found.gl_pathv[i], documents_only);
        }
    }
    globfree(&found);
    return status;
}

// glob() lacks `**/`, so it is tried as no folder, as `*/`, as `*/*/`, and so on.
static Status add_glob(InputList *list, const char *pattern, bool documents_only) {
    const char *any_depth = strstr(pattern, "**/");
    if (any_depth == NULL) {
        return add_matches(list, pattern, documents_only);
    }
    char folders[2 * MAX_GLOB_DEPTH + 1] = "";
    for (size_t depth = 0; depth < MAX_GLOB_DEPTH; depth++) {
        char *fixed;
        TRY(text_format(&fixed, "%.*s%s%s", (int)(any_depth - pattern), pattern, folders,
                        any_depth + 3));
        const Status status = add_matches(list, fixed, documents_only);
        free(fixed);
        TRY(status);
        memcpy(&folders[2 * depth], "*/", sizeof "*/");
    }
    return STATUS_OK;
}

static Status add_named(InputList *list, const char *name, bool documents_only) {
    const int64_t first = list->count;
    if (is_standard_input(name)) {
        return add_file(list, name, NULL);
    }
    if (path_exists(name) || (strpbrk(name, "*?[{") == NULL && name[0] != '~')) {
        TRY(add_path(list, name, documents_only));
        if (list->count > first && strcmp(list->items[first].path, name) == 0) {
            list->items[first].is_named = true;
        }
        return list->count > first ? STATUS_OK : BAD_INPUT("the folder %s holds no files", name);
    }
    TRY(add_glob(list, name, documents_only));
    return list->count > first ? STATUS_OK : BAD_INPUT("no file matches %s", name);
}

void inputs_remove_left_out(InputList *list) {
    int64_t kept = 0;
    for (int64_t i = 0; i < list->count; i++) {
        if (list->items[i].is_left_out) {
            free(list->items[i].path);
        } else {
            list->items[kept++] = list->items[i];
        }
    }
    list->count = kept;
}

static int by_identity(const void *first, const void *second) {
    const Input *a = first;
    const Input *b = second;
    if (a->device != b->device) {
        return a->device < b->device ? -1 : 1;
    }
    return (a->inode > b->inode) - (a->inode < b->inode);
}

static void keep_input(void *input) {
    (void)input;
}

Status inputs_mark_repeats(InputList *earlier, InputList *list) {
    void *seen = NULL;
    bool has_memory = true;
    for (int64_t i = 0; i < earlier->count && has_memory; i++) {
        has_memory = tsearch(&earlier->items[i], &seen, by_identity) != NULL;
    }
    for (int64_t i = 0; i < list->count && has_memory; i++) {
        Input *input = &list->items[i];
        Input **first = input->inode != 0 ? tfind(input, &seen, by_identity) : NULL;
        if (first != NULL && *first != input) {
            input->is_left_out = true;
            (*first)->is_named |= input->is_named;
        }
    }
    tdestroy(seen, keep_input);
    return has_memory ? STATUS_OK : FAILED("out of memory");
}

Status inputs_find(Paths paths, bool documents_only, InputList *list) {
    for (int64_t i = 0; i < paths.count; i++) {
        TRY(add_named(list, paths.items[i], documents_only));
    }
    inputs_remove_left_out(list);
    TRY(inputs_mark_repeats(list, list));
    inputs_remove_left_out(list);
    for (int64_t i = 0; documents_only && i < list->count; i++) {
        if (list->items[i].kind != INPUT_DOCUMENTS) {
            return BAD_INPUT("%s holds tokens, where text or rows are needed", list->items[i].path);
        }
    }
    return STATUS_OK;
}
