// xz and bzip2.
#include "data/files/codec.h"

#ifdef OCTET_LIBARCHIVE

#include <archive.h>
#include <errno.h>

static la_ssize_t supply(struct archive *archive, void *context, const void **bytes) {
    StoredFile *stored = context;
    if (stored_refill(stored) != STATUS_OK) {
        archive_set_error(archive, EIO, "%s", error_message());
        return ARCHIVE_FATAL;
    }
    const Text block = stored->unread;
    stored_consume(stored, block.size);
    *bytes = block.bytes;
    return (la_ssize_t)block.size;
}

static Status failure(struct archive *archive, const StoredFile *stored) {
    if (archive_errno(archive) == ENOMEM) {
        return FAILED("out of memory");
    }
    return BAD_INPUT("%s is truncated or corrupt before byte %lld", stored->name,
                     (long long)stored->position);
}

static Status open_archive(StoredFile *stored, void **state) {
    struct archive *archive = *state = archive_read_new();
    if (archive == NULL) {
        return FAILED("out of memory");
    }
    struct archive_entry *entry;
    if (archive_read_support_filter_xz(archive) != ARCHIVE_OK ||
        archive_read_support_filter_bzip2(archive) != ARCHIVE_OK ||
        archive_read_support_format_raw(archive) != ARCHIVE_OK ||
        archive_read_support_format_empty(archive) != ARCHIVE_OK ||
        archive_read_open(archive, stored, NULL, supply, NULL) != ARCHIVE_OK ||
        archive_filter_code(archive, 0) == ARCHIVE_FILTER_NONE ||
        archive_read_next_header(archive, &entry) < ARCHIVE_OK) {
        return failure(archive, stored);
    }
    return STATUS_OK;
}

static Status read_archive(void *state, StoredFile *stored, size_t size, Buffer *out) {
    if (archive_format(state) == ARCHIVE_FORMAT_EMPTY) {
        return STATUS_OK;
    }
    const la_ssize_t read = archive_read_data(state, out->bytes + out->size, size);
    if (read < 0) {
        return failure(state, stored);
    }
    out->size += (size_t)read;
    return STATUS_OK;
}

static void close_archive(void *state) {
    archive_read_free(state);
}

const Codec LIBARCHIVE_CODEC = {open_archive, read_archive, close_archive};

#else

static Status refuse(StoredFile *stored, void **state) {
    (void)state;
    return BAD_INPUT("%s is packed with xz or bzip2, and this octet was built without libarchive; "
                     "unpack it first",
                     stored->name);
}

const Codec LIBARCHIVE_CODEC = {.open = refuse};

#endif
