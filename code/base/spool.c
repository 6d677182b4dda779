#include "base/spool.h"

#include "base/disk.h"
#include "base/memory.h"
#include "base/size.h"

#include <unistd.h>

// Not /tmp, which is often memory itself.
static const char *temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder != NULL && folder[0] != '\0' ? folder : "/var/tmp";
}

Status temporary_file_failure(void) {
    return FAILED("cannot keep a temporary file in %s: %s; set TMPDIR to a folder with room",
                  temporary_folder(), strerror(errno));
}

Status temporary_file_open(FILE **file) {
    char *path;
    TRY(text_format(&path, "%s/octet-XXXXXX", temporary_folder()));
    const int descriptor = mkstemp(path);
    *file = descriptor >= 0 ? fdopen(descriptor, "w+b") : NULL;
    const Status status = *file != NULL ? STATUS_OK : temporary_file_failure();
    if (descriptor >= 0) {
        unlink(path);
    }
    free(path);
    return status;
}

Status spool_append(Spool *spool, Text bytes) {
    Buffer *tail = &spool->tail;
    if (tail->size >= SPOOL_MEMORY_BYTES) {
        if (spool->file == NULL) {
            TRY(temporary_file_open(&spool->file));
        }
        if (fwrite(tail->bytes, tail->size, 1, spool->file) != 1 || fflush(spool->file) != 0) {
            return temporary_file_failure();
        }
        spool->file_bytes += (int64_t)tail->size;
        tail->size = 0;
    }
    return buffer_append(tail, bytes);
}

Status spool_read(const Spool *spool, int64_t offset, size_t size, char *bytes) {
    const size_t filed = (size_t)min_i64((int64_t)size, max_i64(spool->file_bytes - offset, 0));
    if (filed > 0) {
        TRY(disk_read(fileno(spool->file), "a temporary file", offset, filed, bytes));
    }
    if (filed < size) {
        memcpy(bytes + filed, spool->tail.bytes + max_i64(offset - spool->file_bytes, 0),
               size - filed);
    }
    return STATUS_OK;
}

void spool_free(Spool *spool) {
    if (spool->file != NULL) {
        fclose(spool->file);
    }
    free(spool->tail.bytes);
}
