// The input is a shard. It is tried as it is, and then with its size and every checksum made right,
// so that damage gets past them.

#include "base/hash.h"
#include "base/size.h"
#include "data/corpus.h"
#include "fuzz/fuzz.h"

#include <stdlib.h>

enum { TOKENS_AT_ONCE = 1000 };

static char path[] = "input" SHARD_SUFFIX;

static void seal_block(Text file, ShardBlock *block, uint64_t seed) {
    if (block->offset <= file.size && block->size <= file.size - block->offset) {
        block->checksum = hash_bytes(file.bytes + block->offset, block->size, seed);
    }
}

static void seal(char *bytes, size_t size) {
    const Text file = {bytes, size};
    ShardHeader header;
    memcpy(&header, bytes, sizeof header);
    const uint64_t frames = ((uint64_t)header.tokens - 1) / size_max(header.frame_tokens, 1) + 1;
    if (frames <= size / sizeof(ShardBlock)) {
        header.index_offset = size - frames * sizeof(ShardBlock);
        for (uint64_t frame = 0; frame < frames; frame++) {
            ShardBlock block;
            char *entry = bytes + header.index_offset + frame * sizeof block;
            memcpy(&block, entry, sizeof block);
            seal_block(file, &block, frame);
            memcpy(entry, &block, sizeof block);
        }
    }
    seal_block(file, &header.tokenizer, 0);
    header.checksum = hash_bytes(&header, offsetof(ShardHeader, checksum), 0);
    memcpy(bytes, &header, sizeof header);
}

static void read_tokens(const Corpus *corpus, int64_t vocab) {
    FrameReader reader = {0};
    int32_t ids[TOKENS_AT_ONCE];
    for (int64_t first = 0; first < corpus_tokens(corpus); first += TOKENS_AT_ONCE) {
        const int64_t count = min_i64(TOKENS_AT_ONCE, corpus_tokens(corpus) - first);
        if (!accepted(corpus_read(corpus, &reader, first, count, ids))) {
            break;
        }
        for (int64_t i = 0; i < count; i++) {
            REQUIRE(ids[i] >= 0 && (ids[i] & TOKEN_ID_MASK) < vocab);
        }
    }
    frame_reader_free(&reader);
}

static void try_shard(Text file) {
    put_file(path, &file, 1);
    Input input = {path, INPUT_SHARD, (int64_t)file.size};
    ShardHeader header;
    Tokenizer *tokenizer;
    if (!accepted(shard_read_header(&input, &header)) ||
        !accepted(shard_read_tokenizer(path, &header, &tokenizer))) {
        return;
    }
    const Encoding encoding = {.tokenizer = tokenizer,
                               .vocab = tokenizer_vocab(tokenizer),
                               .edges = {EDGES_ROWS, header.document_token}};
    Corpus *corpus;
    if (accepted(corpus_open(&(InputList){&input, 1, 1}, &encoding, &corpus))) {
        accepted(corpus_drop_last_end(corpus));
        read_tokens(corpus, encoding.vocab);
        corpus_close(corpus);
    }
    tokenizer_destroy(tokenizer);
}

void fuzz(Text input) {
    try_shard(input);
    Buffer copy = {0};
    if (input.size >= sizeof(ShardHeader) && buffer_append(&copy, input) == STATUS_OK) {
        seal(copy.bytes, copy.size);
        try_shard(buffer_text(&copy));
    }
    free(copy.bytes);
}
