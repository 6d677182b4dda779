#include "store/memo.h"

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_MEMO_BYTES = 4 << 20 };

// The XDG specification has a relative path ignored.
static Status memo_path(const char *kind, uint64_t key, char **path) {
    const char *cache = getenv("XDG_CACHE_HOME");
    const bool named = cache != NULL && cache[0] == '/';
    const char *root = named ? cache : getenv("HOME");
    if (root == NULL || root[0] != '/') {
        return FAILED("there is no cache folder");
    }
    return text_format(path, "%s%s/octet/" OCTET_VERSION "/%s-%016" PRIx64 ".json", root,
                       named ? "" : "/.cache", kind, key);
}

json_t *memo_recall(const char *kind, uint64_t key) {
    char *path = NULL;
    json_t *object = NULL;
    const bool found = memo_path(kind, key, &path) == STATUS_OK &&
                       json_read_object(path, MOST_MEMO_BYTES, &object) == STATUS_OK;
    free(path);
    return found ? object : NULL;
}

void memo_keep(const char *kind, uint64_t key, const json_t *object) {
    char *path = NULL;
    char *folder = NULL;
    char *text = NULL;
    if (memo_path(kind, key, &path) == STATUS_OK && path_parent(path, &folder) == STATUS_OK &&
        folder_make(folder) == STATUS_OK && json_line(object, JSON_COMPACT, &text) == STATUS_OK) {
        (void)file_write(path, text, strlen(text));
    }
    free(path);
    free(folder);
    free(text);
}
