#include "base/memory.h"
#include "data/files/codec.h"

#define ZLIB_CONST
#include <zlib.h>

enum { WITH_GZIP_HEADER = 16 };

static Status open_gzip(StoredFile *stored, void **state) {
    (void)stored;
    z_stream *gzip;
    TRY(ALLOCATE(&gzip, 1));
    *state = gzip;
    return inflateInit2(gzip, MAX_WBITS + WITH_GZIP_HEADER) == Z_OK ? STATUS_OK
                                                                    : FAILED("out of memory");
}

// A file may have many members, and zeros after any of them.
static Status read_gzip(void *state, StoredFile *stored, size_t size, Buffer *out) {
    z_stream *gzip = state;
    gzip->next_out = (Bytef *)out->bytes + out->size;
    gzip->avail_out = (uInt)size;
    while (gzip->avail_out == size) {
        TRY(stored_refill(stored));
        const Text from = stored->unread;
        if (gzip->total_in == 0 && from.size == 0) {
            break;
        }
        if (gzip->total_in == 0 && from.bytes[0] == '\0') {
            stored_consume(stored, 1);
            continue;
        }
        gzip->next_in = (const Bytef *)from.bytes;
        gzip->avail_in = (uInt)from.size;
        const int result = inflate(gzip, Z_NO_FLUSH);
        stored_consume(stored, from.size - gzip->avail_in);
        switch (result) {
        case Z_OK: break;
        case Z_STREAM_END: inflateReset(gzip); break;
        case Z_BUF_ERROR: return stored_is_truncated(stored);
        case Z_MEM_ERROR: return FAILED("out of memory");
        default: return stored_is_corrupt(stored, gzip->msg);
        }
    }
    out->size += size - gzip->avail_out;
    return STATUS_OK;
}

static void close_gzip(void *state) {
    inflateEnd(state);
    free(state);
}

const Codec GZIP_CODEC = {open_gzip, read_gzip, close_gzip};
