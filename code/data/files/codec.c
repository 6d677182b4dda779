#include "data/files/codec.h"

#include "base/file.h"

Status stored_refill(StoredFile *stored) {
    if (stored->unread.size > 0) {
        return STATUS_OK;
    }
    stored->unread =
        (Text){stored->block, fread(stored->block, 1, sizeof stored->block, stored->file)};
    stored->position += (int64_t)stored->unread.size;
    return ferror(stored->file) ? path_unreadable(stored->name) : STATUS_OK;
}

Status stored_is_corrupt(const StoredFile *stored, const char *reason) {
    return BAD_INPUT("%s is corrupt before byte %lld: %s", stored->name,
                     (long long)stored->position,
                     reason != NULL ? reason : "it cannot be unpacked");
}

Status stored_is_truncated(const StoredFile *stored) {
    return BAD_INPUT("%s is truncated: it ends at byte %lld, inside its compressed data",
                     stored->name, (long long)stored->position);
}
