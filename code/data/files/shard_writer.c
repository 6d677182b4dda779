#include "data/files/shard_writer.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/size.h"
#include "data/files/shard.h"
#include "data/files/shard_folder.h"

#include <errno.h>
#include <unistd.h>

// Names sort in order only while their numbers have the same count of digits.
enum { COMPRESSION_LEVEL = 1, MAX_SHARDS = 1000000 };

struct ShardWriter {
    ShardPlan plan;
    ShardFolder folder;
    ShardTotals totals;
    ZSTD_CCtx *zstd;
    Buffer tokenizer;  // compressed once, for all shards
    ShardHeader blank; // a shard's header before its first token

    // The shard being written, if header.tokens > 0.
    AtomicFile file;
    ShardHeader header;
    uint64_t size;
    Buffer index;
    Buffer packed; // the tokens of the frame being filled
    Buffer marks;  // and its marks, each with its place in the frame for an id
    Buffer stored;
};

static Status compress(ShardWriter *writer, Text text, Buffer *stored) {
    const size_t bound = ZSTD_compressBound(text.size);
    stored->size = 0;
    TRY(buffer_reserve(stored, bound));
    const size_t size = ZSTD_compressCCtx(writer->zstd, stored->bytes, bound, text.bytes, text.size,
                                          COMPRESSION_LEVEL);
    if (ZSTD_isError(size)) {
        return FAILED("cannot compress: %s", ZSTD_getErrorName(size));
    }
    stored->size = size;
    return STATUS_OK;
}

static Status compress_tokenizer(ShardWriter *writer) {
    const Text config = tokenizer_config(writer->plan.tokenizer);
    Buffer *files = &writer->stored;
    TRY(buffer_append(files, tokenizer_json(writer->plan.tokenizer)));
    TRY(buffer_append(files, (Text){"", config.size > 0}));
    TRY(buffer_append(files, config));
    return compress(writer, buffer_text(files), &writer->tokenizer);
}

static Status prepare(ShardWriter *writer) {
    const Tokenizer *tokenizer = writer->plan.tokenizer;
    const Buffer *stored = &writer->tokenizer;
    writer->zstd = ZSTD_createCCtx();
    if (writer->zstd == NULL) {
        return FAILED("out of memory");
    }
    TRY(compress_tokenizer(writer));
    writer->blank = (ShardHeader){
        .frame = {SHARD_SKIPPABLE_MAGIC,
                  (uint32_t)(sizeof(ShardHeader) - sizeof(SkippableFrame) + stored->size)},
        .version = SHARD_VERSION,
        .token_bytes = (uint32_t)packed_token_bytes(tokenizer_vocab(tokenizer)),
        .frame_tokens = SHARD_FRAME_TOKENS,
        .document_token = writer->plan.document_token,
        .vocab = tokenizer_vocab(tokenizer),
        .tokenizer_fingerprint = tokenizer_fingerprint(tokenizer),
        .tokenizer = {sizeof(ShardHeader), stored->size,
                      hash_bytes(stored->bytes, stored->size, 0)},
    };
    memcpy(writer->blank.signature, SHARD_SIGNATURE, sizeof writer->blank.signature);
    writer->header = writer->blank;
    return shard_folder_claim(writer->plan.folder, &writer->folder);
}

static void destroy(ShardWriter *writer) {
    ZSTD_freeCCtx(writer->zstd);
    free(writer->tokenizer.bytes);
    free(writer->index.bytes);
    free(writer->packed.bytes);
    free(writer->marks.bytes);
    free(writer->stored.bytes);
    free(writer);
}

Status shard_writer_open(const ShardPlan *plan, ShardWriter **writer) {
    TRY(ALLOCATE(writer, 1));
    (*writer)->plan = *plan;
    (*writer)->file.descriptor = -1;
    const Status status = prepare(*writer);
    if (status != STATUS_OK) {
        destroy(*writer);
        *writer = NULL;
    }
    return status;
}

static Status append(ShardWriter *writer, const void *bytes, size_t size) {
    writer->size += size;
    return atomic_file_write(&writer->file, bytes, size);
}

static Status start_shard(ShardWriter *writer) {
    if (writer->totals.shards == MAX_SHARDS) {
        return BAD_INPUT("this would make over %d shards; make them larger", MAX_SHARDS);
    }
    char *path;
    TRY(path_join(writer->plan.folder, shard_name(writer->totals.shards).text, &path));
    const Status status = atomic_file_open(path, &writer->file);
    free(path);
    TRY(status);
    writer->size = 0;
    writer->index.size = 0;
    TRY(append(writer, &writer->header, sizeof writer->header)); // to be overwritten
    return append(writer, writer->tokenizer.bytes, writer->tokenizer.size);
}

static Status note_marks(ShardWriter *writer, const int32_t *ids, int64_t count) {
    const int64_t first = writer->header.tokens % SHARD_FRAME_TOKENS;
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] > TOKEN_ID_MASK) {
            const int32_t entry = (ids[i] & ~TOKEN_ID_MASK) | (int32_t)(first + i);
            TRY(buffer_append(&writer->marks, (Text){(const char *)&entry, sizeof entry}));
        }
    }
    return STATUS_OK;
}

static Status store_marks(ShardWriter *writer) {
    const SkippableFrame frame = {SHARD_SKIPPABLE_MAGIC, (uint32_t)writer->marks.size};
    TRY(buffer_append(&writer->stored, (Text){(const char *)&frame, sizeof frame}));
    TRY(buffer_append(&writer->stored, buffer_text(&writer->marks)));
    writer->marks.size = 0;
    return STATUS_OK;
}

static Status finish_frame(ShardWriter *writer) {
    const Text packed = buffer_text(&writer->packed);
    const Buffer *stored = &writer->stored;
    if (packed.size == 0) {
        return STATUS_OK;
    }
    TRY(compress(writer, packed, &writer->stored));
    TRY(store_marks(writer));
    const uint64_t frame = writer->index.size / sizeof(ShardBlock);
    const ShardBlock block = {writer->size, stored->size,
                              hash_bytes(stored->bytes, stored->size, frame)};
    writer->header.content_hash =
        hash_bytes(packed.bytes, packed.size, writer->header.content_hash);
    writer->packed.size = 0;
    TRY(buffer_append(&writer->index, (Text){(const char *)&block, sizeof block}));
    return append(writer, stored->bytes, stored->size);
}

static Status finish_shard(ShardWriter *writer) {
    ShardHeader *header = &writer->header;
    TRY(finish_frame(writer));
    const SkippableFrame frame = {SHARD_SKIPPABLE_MAGIC, (uint32_t)writer->index.size};
    TRY(append(writer, &frame, sizeof frame));
    header->index_offset = writer->size;
    TRY(append(writer, writer->index.bytes, writer->index.size));
    header->checksum = hash_bytes(header, offsetof(ShardHeader, checksum), 0);
    if (lseek(writer->file.descriptor, 0, SEEK_SET) != 0) {
        return FAILED("cannot write %s: %s", writer->file.path, strerror(errno));
    }
    TRY(atomic_file_write(&writer->file, header, sizeof *header));
    *header = writer->blank;
    writer->totals.shards++;
    writer->totals.bytes += (int64_t)writer->size;
    return atomic_file_close(&writer->file, STATUS_OK);
}

Status shard_writer_add(ShardWriter *writer, const int32_t *ids, int64_t count) {
    ShardHeader *header = &writer->header;
    while (count > 0) {
        if (header->tokens == 0) {
            TRY(start_shard(writer));
        }
        const int64_t frame_room = SHARD_FRAME_TOKENS - header->tokens % SHARD_FRAME_TOKENS;
        const int64_t shard_room = writer->plan.shard_tokens - header->tokens;
        const int64_t taken = min_i64(count, min_i64(frame_room, shard_room));
        TRY(tokens_pack(ids, taken, (int)header->token_bytes, &writer->packed));
        TRY(note_marks(writer, ids, taken));
        header->tokens += taken;
        ids += taken;
        count -= taken;
        if (taken == shard_room) {
            TRY(finish_shard(writer));
        } else if (taken == frame_room) {
            TRY(finish_frame(writer));
        }
    }
    return STATUS_OK;
}

Status shard_writer_close(ShardWriter *writer, Status status, ShardTotals *totals) {
    if (status == STATUS_OK && writer->header.tokens > 0) {
        status = finish_shard(writer);
    }
    if (status == STATUS_OK && writer->totals.shards == 0) {
        status = BAD_INPUT("the input holds no text");
    }
    status = shard_folder_release(&writer->folder, atomic_file_close(&writer->file, status));
    *totals = writer->totals;
    destroy(writer);
    return status;
}
