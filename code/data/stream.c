#include "data/stream.h"

#include "base/file.h"
#include "base/memory.h"
#include "data/disk.h"
#include "data/inputs.h"

#include <stdio.h>
#include <zstd.h>

enum { STORED_BYTES = 1 << 16 };

struct Stream {
    const char *name;
    FILE *file;
    int64_t position;
    ZSTD_inBuffer unread; // of `stored`
    ZSTD_DCtx *zstd;      // NULL for a plain file
    bool inside_frame;
    char stored[STORED_BYTES];
};

static Status refill(Stream *stream) {
    const size_t size = fread(stream->stored, 1, sizeof stream->stored, stream->file);
    stream->unread = (ZSTD_inBuffer){stream->stored, size, 0};
    stream->position += (int64_t)size;
    return ferror(stream->file) ? path_unreadable(stream->name) : STATUS_OK;
}

static Status start(Stream *stream) {
    if (stream->file == NULL) {
        return path_unreadable(stream->name);
    }
    TRY(refill(stream));
    uint32_t magic;
    memcpy(&magic, stream->stored, sizeof magic);
    if (magic != ZSTD_MAGICNUMBER &&
        (magic & ZSTD_MAGIC_SKIPPABLE_MASK) != ZSTD_MAGIC_SKIPPABLE_START) {
        const bool misnamed = stream->position > 0 && path_has_suffix(stream->name, ".zst");
        return misnamed ? BAD_INPUT("%s is not a zstd file", stream->name) : STATUS_OK;
    }
    stream->zstd = ZSTD_createDCtx();
    if (stream->zstd == NULL) {
        return FAILED("out of memory");
    }
    // Public dumps are often packed with `zstd --long=31`.
    ZSTD_DCtx_setParameter(stream->zstd, ZSTD_d_windowLogMax,
                           ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
    return STATUS_OK;
}

Status stream_open(const char *path, Stream **stream) {
    TRY(ALLOCATE(stream, 1));
    (*stream)->name = is_standard_input(path) ? "standard input" : path;
    (*stream)->file = is_standard_input(path) ? stdin : fopen(path, "rbe");
    const Status status = start(*stream);
    if (status != STATUS_OK) {
        stream_close(*stream);
        *stream = NULL;
    }
    return status;
}

void stream_close(Stream *stream) {
    if (stream == NULL) {
        return;
    }
    if (stream->file != NULL && stream->file != stdin) {
        fclose(stream->file);
    }
    ZSTD_freeDCtx(stream->zstd);
    free(stream);
}

// Moves what it can from the unread bytes to the output.
static Status convert(Stream *stream, ZSTD_outBuffer *out) {
    ZSTD_inBuffer *in = &stream->unread;
    if (stream->zstd == NULL) {
        const size_t left = in->size - in->pos;
        const size_t size = left < out->size - out->pos ? left : out->size - out->pos;
        memcpy((char *)out->dst + out->pos, stream->stored + in->pos, size);
        in->pos += size;
        out->pos += size;
        return STATUS_OK;
    }
    const size_t result = ZSTD_decompressStream(stream->zstd, out, in);
    if (ZSTD_isError(result)) {
        return BAD_INPUT("%s is corrupt before byte %lld: %s", stream->name,
                         (long long)stream->position, ZSTD_getErrorName(result));
    }
    stream->inside_frame = result != 0;
    return STATUS_OK;
}

Status stream_read(Stream *stream, size_t size, Buffer *buffer) {
    TRY(buffer_reserve(buffer, size));
    ZSTD_outBuffer out = {buffer->bytes + buffer->size, size, 0};
    while (out.pos < size) {
        if (stream->unread.pos == stream->unread.size) {
            TRY(refill(stream));
        }
        const bool at_end = stream->unread.size == 0;
        if (at_end && !stream->inside_frame) {
            break;
        }
        const size_t before = out.pos;
        TRY(convert(stream, &out));
        if (at_end && stream->inside_frame && out.pos == before) {
            return BAD_INPUT("%s is truncated: it ends at byte %lld, inside a zstd frame",
                             stream->name, (long long)stream->position);
        }
    }
    buffer->size += out.pos;
    return STATUS_OK;
}

const char *stream_name(const Stream *stream) {
    return stream->name;
}

int64_t stream_position(const Stream *stream) {
    return stream->position;
}
