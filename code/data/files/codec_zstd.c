#include "base/memory.h"
#include "data/files/codec.h"

#include <zstd.h>
#include <zstd_errors.h>

typedef struct {
    ZSTD_DCtx *context;
    bool inside_frame;
} Zstd;

static Status open_zstd(StoredFile *stored, void **state) {
    (void)stored;
    Zstd *zstd;
    TRY(ALLOCATE(&zstd, 1));
    *state = zstd;
    zstd->context = ZSTD_createDCtx();
    if (zstd->context == NULL) {
        return FAILED("out of memory");
    }
    ZSTD_DCtx_setParameter(zstd->context, ZSTD_d_windowLogMax,
                           ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
    return STATUS_OK;
}

static Status read_zstd(void *state, StoredFile *stored, size_t size, Buffer *out) {
    Zstd *zstd = state;
    ZSTD_outBuffer to = {out->bytes + out->size, size, 0};
    while (to.pos == 0) {
        TRY(stored_refill(stored));
        ZSTD_inBuffer from = {stored->unread.bytes, stored->unread.size, 0};
        if (from.size == 0 && !zstd->inside_frame) {
            break;
        }
        const size_t result = ZSTD_decompressStream(zstd->context, &to, &from);
        if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation) {
            return FAILED("out of memory");
        }
        if (ZSTD_isError(result)) {
            return stored_is_corrupt(stored, ZSTD_getErrorName(result));
        }
        stored_consume(stored, from.pos);
        zstd->inside_frame = result != 0;
        if (from.size == 0 && to.pos == 0 && zstd->inside_frame) {
            return stored_is_truncated(stored);
        }
    }
    out->size += to.pos;
    return STATUS_OK;
}

static void close_zstd(void *state) {
    Zstd *zstd = state;
    ZSTD_freeDCtx(zstd->context);
    free(zstd);
}

const Codec ZSTD_CODEC = {open_zstd, read_zstd, close_zstd};
