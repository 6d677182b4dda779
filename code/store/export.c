// Where an export goes. It is written inside a new folder beside its place, and then renamed.
#include "store/export_parts.h"

#include "base/memory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

// Counts a folder's entries, and refuses any that would be lost if an export replaced them.
static Status count_export_files(const char *path, int64_t *count) {
    DIR *folder = opendir(path);
    if (folder == NULL) {
        return BAD_INPUT("cannot read %s: %s", path, strerror(errno));
    }
    Status status = STATUS_OK;
    for (const struct dirent *entry; status == STATUS_OK && (entry = readdir(folder)) != NULL;) {
        if (hf_writes_file(entry->d_name) && entry->d_type != DT_DIR) {
            ++*count;
        } else if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) {
            status = BAD_INPUT("%s holds %s, which is no part of an export; choose another folder",
                               path, entry->d_name);
        }
    }
    closedir(folder);
    return status;
}

static Status check_place(const ExportTarget *target) {
    const char *path = target->path;
    if (path[0] == '\0') {
        return BAD_INPUT("the export needs a name");
    }
    if (target->kind == EXPORT_GGUF && (path_is_folder(path) || path_has_suffix(path, "/"))) {
        return BAD_INPUT("%s is a folder, and a GGUF export is a file; name one inside it", path);
    }
    if (!path_exists(path)) {
        return STATUS_OK;
    }
    int64_t files = 0;
    if (path_is_folder(path)) {
        TRY(count_export_files(path, &files));
    } else if (target->kind == EXPORT_GGUF && gguf_is_file(path)) {
        files = 1;
    } else {
        return BAD_INPUT("%s exists and is not %s; choose another name", path,
                         target->kind == EXPORT_GGUF ? "a GGUF file" : "a folder");
    }
    if (files > 0 && !target->replace) {
        return BAD_INPUT("%s exists; choose another name, or add --force to replace it", path);
    }
    return STATUS_OK;
}

Status export_check(const ExportedModel *model, const ExportTarget *target) {
    if (target->kind == EXPORT_GGUF) {
        TRY(gguf_check(model));
    }
    return check_place(target);
}

// A plain rename replaces a file or an empty folder. An earlier folder trades places with the new
// one, or on a file system that cannot do that, moves to `aside` first.
static Status move_into_place(const char *staged, const char *aside, const char *path) {
    if (rename(staged, path) == 0) {
        return STATUS_OK;
    }
    if (errno != ENOTEMPTY && errno != EEXIST) {
        return FAILED("cannot create %s: %s", path, strerror(errno));
    }
    if (renameat2(AT_FDCWD, staged, AT_FDCWD, path, RENAME_EXCHANGE) == 0) {
        return STATUS_OK;
    }
    if (rename(path, aside) == 0 && rename(staged, path) == 0) {
        return STATUS_OK;
    }
    const Status status = FAILED("cannot replace %s: %s", path, strerror(errno));
    (void)rename(aside, path);
    return status;
}

typedef struct {
    char *path;   // the target's, with links followed and no slash at the end
    char *parent; // the folder that holds it
    char *stage;  // NULL until it exists
    char *staged, *aside;
} Places;

static Status make_stage(const char *target, Places *places) {
    places->path = realpath(target, NULL);
    if (places->path == NULL) {
        TRY(text_format(&places->path, "%s", target));
    }
    for (size_t end = strlen(places->path); end > 1 && places->path[end - 1] == '/'; end--) {
        places->path[end - 1] = '\0';
    }
    TRY(path_parent(places->path, &places->parent));
    TRY(folder_make(places->parent));
    char *stage;
    TRY(text_format(&stage, "%s.partial-XXXXXX", places->path));
    if (mkdtemp(stage) == NULL) {
        const Status status = FAILED("cannot create %s: %s", target, strerror(errno));
        free(stage);
        return status;
    }
    places->stage = stage;
    TRY(path_join(stage, "new", &places->staged));
    return path_join(stage, "old", &places->aside);
}

static Status write_and_move(const ExportedModel *model, const ExportTarget *target,
                             Places *places) {
    TRY(make_stage(target->path, places));
    TRY((target->kind == EXPORT_HF ? hf_write : gguf_write)(model, target->format, places->staged));
    TRY(check_place(target)); // again, since writing takes a while
    TRY(move_into_place(places->staged, places->aside, places->path));
    return folder_sync(places->parent);
}

Status export_write(const ExportedModel *model, const ExportTarget *target) {
    TRY(export_check(model, target));
    Places places = {0};
    Status status = write_and_move(model, target, &places);
    if (places.stage != NULL) {
        const Status removal = path_remove(places.stage);
        status = status != STATUS_OK ? status : removal;
    }
    free(places.path);
    free(places.parent);
    free(places.stage);
    free(places.staged);
    free(places.aside);
    return status;
}
