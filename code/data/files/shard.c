#include "data/files/shard.h"

#include "base/disk.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/size.h"

enum {
    MAX_FRAME_TOKENS = 1 << 24,
    MAX_BLOCK_BYTES = 2 * TOKENIZER_MOST_BYTES, // stored or unpacked
};

bool starts_like_shard(Text start) {
    const size_t place = offsetof(ShardHeader, signature);
    return start.size >= place && start.bytes[0] == (char)(SHARD_SKIPPABLE_MAGIC & 0x7f) &&
           text_starts_with(text_slice(start, place, start.size), text_of(SHARD_SIGNATURE));
}

Status shard_check_finished(const char *path) {
    char *folder;
    char *mark = NULL;
    TRY(path_parent(path, &folder));
    Status status = path_join(folder, UNFINISHED_MARK, &mark);
    if (status == STATUS_OK && path_exists(mark)) {
        status =
            BAD_INPUT("the shards in %s are incomplete: `octet tokenize` was interrupted or is "
                      "still running; let it finish, or run it again",
                      folder);
    }
    free(mark);
    free(folder);
    return status;
}

static bool is_sound(const ShardHeader *header) {
    return header->checksum == hash_bytes(header, offsetof(ShardHeader, checksum), 0) &&
           header->vocab > 0 && header->vocab <= MAX_VOCAB &&
           header->token_bytes == (uint32_t)packed_token_bytes(header->vocab) &&
           header->frame_tokens > 0 && header->frame_tokens <= MAX_FRAME_TOKENS &&
           header->document_token >= NO_TOKEN && header->document_token < header->vocab &&
           header->tokens >= 0 && header->tokens < (int64_t)1 << 48 &&
           header->index_offset < (uint64_t)1 << 56;
}

Status shard_read_header(const Input *input, ShardHeader *header) {
    const char *path = input->path;
    TRY(disk_read_path(path, 0, sizeof *header, header));
    if (!starts_like_shard((Text){(const char *)header, sizeof *header})) {
        return BAD_INPUT("%s is corrupt at byte 0, or was not written by `octet tokenize`", path);
    }
    if (header->version > SHARD_VERSION) {
        return BAD_INPUT("%s is a shard of version %u; this octet reads up to version %d", path,
                         header->version, SHARD_VERSION);
    }
    if (!is_sound(header)) {
        return BAD_INPUT("%s is corrupt in its header, bytes 0 to %zu", path, sizeof *header);
    }
    const int64_t frames = ceil_div(header->tokens, header->frame_tokens);
    const int64_t size = (int64_t)header->index_offset + frames * (int64_t)sizeof(ShardBlock);
    if (input->size != size) {
        return BAD_INPUT("%s is %s: it ends at byte %lld, and should end at byte %lld", path,
                         input->size < size ? "truncated" : "corrupt", (long long)input->size,
                         (long long)size);
    }
    return STATUS_OK;
}

// `sound` tells whether the block lies within the file and has its checksum.
static Status read_block(const char *path, const ShardHeader *header, const ShardBlock *block,
                         uint64_t seed, Buffer *stored, bool *sound) {
    *sound = block->size <= MAX_BLOCK_BYTES && block->offset <= header->index_offset &&
             block->size <= header->index_offset - block->offset;
    stored->size = 0;
    if (*sound) {
        TRY(buffer_reserve(stored, block->size));
        TRY(disk_read_path(path, (int64_t)block->offset, block->size, stored->bytes));
        stored->size = block->size;
        *sound = hash_bytes(stored->bytes, stored->size, seed) == block->checksum;
    }
    return STATUS_OK;
}

static Status corrupt_tokenizer(const char *path, const ShardHeader *header) {
    return BAD_INPUT("%s is corrupt in its tokenizer, at byte %llu", path,
                     (unsigned long long)header->tokenizer.offset);
}

static Status read_stored_tokenizer(const char *path, const ShardHeader *header, Buffer *stored) {
    bool sound;
    TRY(read_block(path, header, &header->tokenizer, 0, stored, &sound));
    return sound ? STATUS_OK : corrupt_tokenizer(path, header);
}

static Status prepare(FrameReader *reader) {
    reader->zstd = reader->zstd != NULL ? reader->zstd : ZSTD_createDCtx();
    return reader->zstd != NULL ? STATUS_OK : FAILED("out of memory");
}

static Status unpack_tokenizer(const char *path, const ShardHeader *header, FrameReader *reader) {
    const Buffer *stored = &reader->stored;
    TRY(prepare(reader));
    TRY(read_stored_tokenizer(path, header, &reader->stored));
    const unsigned long long size = ZSTD_getFrameContentSize(stored->bytes, stored->size);
    if (size > MAX_BLOCK_BYTES) {
        return corrupt_tokenizer(path, header);
    }
    TRY(buffer_reserve(&reader->packed, size));
    reader->packed.size =
        ZSTD_decompressDCtx(reader->zstd, reader->packed.bytes, size, stored->bytes, stored->size);
    return reader->packed.size == size ? STATUS_OK : corrupt_tokenizer(path, header);
}

static TokenizerFiles files_of(Text block) {
    const size_t end = strnlen(block.bytes, block.size);
    return (TokenizerFiles){.json = text_slice(block, 0, end),
                            .config = text_slice(block, end + (end < block.size), block.size)};
}

Status shard_read_tokenizer(const char *path, const ShardHeader *header, Tokenizer **tokenizer) {
    FrameReader reader = {0};
    char *name = NULL;
    Status status = unpack_tokenizer(path, header, &reader);
    if (status == STATUS_OK) {
        status = reader.packed.size > 0 ? text_format(&name, "the tokenizer of %s", path)
                                        : text_format(&name, "bytes");
    }
    if (status == STATUS_OK) {
        status = tokenizer_parse(files_of(buffer_text(&reader.packed)), name, tokenizer);
    }
    free(name);
    frame_reader_free(&reader);
    return status;
}

void frame_reader_free(FrameReader *reader) {
    ZSTD_freeDCtx(reader->zstd);
    free(reader->stored.bytes);
    free(reader->marks.bytes);
    free(reader->packed.bytes);
    *reader = (FrameReader){0};
}

// They follow the tokens, in a skippable frame that zstd has found sound.
static Status keep_marks(FrameReader *reader) {
    const Text stored = buffer_text(&reader->stored);
    const size_t tokens_end = ZSTD_findFrameCompressedSize(stored.bytes, stored.size);
    const size_t start =
        ZSTD_isError(tokens_end) ? stored.size : tokens_end + sizeof(SkippableFrame);
    reader->marks.size = 0;
    return start < stored.size
               ? buffer_append(&reader->marks, text_slice(stored, start, stored.size))
               : STATUS_OK;
}

static Status load_frame(const char *path, const ShardHeader *header, FrameReader *reader,
                         int64_t frame) {
    reader->shard = NULL;
    TRY(prepare(reader));
    if (frame == 0) { // so that a pass over all tokens checks the whole file
        TRY(read_stored_tokenizer(path, header, &reader->stored));
    }
    const int64_t first = frame * header->frame_tokens;
    const int64_t count = min_i64(header->frame_tokens, header->tokens - first);
    const size_t size = (size_t)count * header->token_bytes;
    const int64_t entry = (int64_t)header->index_offset + frame * (int64_t)sizeof(ShardBlock);
    ShardBlock block;
    bool sound;
    TRY(disk_read_path(path, entry, sizeof block, &block));
    TRY(read_block(path, header, &block, (uint64_t)frame, &reader->stored, &sound));
    TRY(buffer_reserve(&reader->packed, size));
    if (!sound || ZSTD_decompressDCtx(reader->zstd, reader->packed.bytes, size,
                                      reader->stored.bytes, reader->stored.size) != size) {
        return BAD_INPUT("%s is corrupt in frame %lld, at byte %llu (tokens %lld to %lld); copy it "
                         "or tokenize it again",
                         path, (long long)frame, (unsigned long long)block.offset, (long long)first,
                         (long long)(first + count - 1));
    }
    TRY(keep_marks(reader));
    reader->shard = header;
    reader->frame = frame;
    return STATUS_OK;
}

Status shard_read(const char *path, const ShardHeader *header, FrameReader *reader, int64_t first,
                  int64_t count, int32_t *ids) {
    const int64_t frame = first / header->frame_tokens;
    if (reader->shard != header || reader->frame != frame) {
        TRY(load_frame(path, header, reader, frame));
    }
    tokens_unpack(reader->packed.bytes + first % header->frame_tokens * header->token_bytes, count,
                  (int)header->token_bytes, ids);
    return STATUS_OK;
}

void shard_add_marks(const FrameReader *reader, int64_t first, int64_t count, int32_t *ids) {
    const int64_t skipped = first % reader->shard->frame_tokens;
    uint32_t entry;
    for (size_t at = 0; at + sizeof entry <= reader->marks.size; at += sizeof entry) {
        memcpy(&entry, reader->marks.bytes + at, sizeof entry);
        const int64_t place = (int64_t)(entry & TOKEN_ID_MASK) - skipped;
        if (place >= 0 && place < count) {
            ids[place] |= (int32_t)(entry & (TOKEN_IS_FIRST | TOKEN_IS_APPENDED));
        }
    }
}
