#include "data/corpus.h"

#include "base/memory.h"
#include "base/size.h"
#include "data/bin.h"
#include "data/disk.h"
#include "data/hash.h"
#include "data/spool.h"
#include "data/tokenize.h"

// A token file, or a run of document files.
typedef struct {
    const char *path;
    InputKind kind;
    int64_t first;    // its first token's place in the corpus
    BinLayout layout; // in its file or in the spool; of a shard, only the count
    ShardHeader shard;
} Part;

struct Corpus {
    int64_t vocab, tokens;
    Part *parts; // none of them empty
    int64_t part_count, part_capacity;
    Spool spool; // the tokens of all documents
    int64_t spooled_bytes;
    uint64_t fingerprint;
};

typedef struct {
    Corpus *corpus;
    Buffer packed;
} Spooling;

static Status spool_tokens(void *context, const int32_t *ids, int64_t count) {
    Spooling *spooling = context;
    Corpus *corpus = spooling->corpus;
    Buffer *packed = &spooling->packed;
    packed->size = 0;
    TRY(tokens_pack(ids, count, packed_token_bytes(corpus->vocab), packed));
    corpus->spooled_bytes += (int64_t)packed->size;
    // A polynomial in the ids, which unlike a chain of hashes ignores how they were cut in chunks.
    uint64_t fingerprint = corpus->fingerprint;
    for (int64_t i = 0; i < count; i++) {
        fingerprint = (fingerprint + (uint64_t)ids[i]) * 0x9e3779b97f4a7c15U;
    }
    corpus->fingerprint = fingerprint;
    return spool_append(&corpus->spool, buffer_text(packed));
}

static Status open_documents(Corpus *corpus, const Input *inputs, int64_t count,
                             const Encoding *encoding, Part *part) {
    const Documents documents = encoding_documents(encoding, inputs, count);
    const int64_t offset = corpus->spooled_bytes;
    Spooling spooling = {.corpus = corpus};
    TokenizeTotals totals;
    const Status status = documents_tokenize(&documents, encoding->document_token,
                                             &(TokenSink){&spooling, spool_tokens}, &totals);
    free(spooling.packed.bytes);
    part->layout = (BinLayout){offset, totals.tokens, packed_token_bytes(corpus->vocab)};
    return status;
}

static Status open_shard(Corpus *corpus, const Input *input, const Tokenizer *tokenizer,
                         Part *part) {
    TRY(shard_read_header(input, &part->shard));
    if (!tokenizer_reads(tokenizer, part->shard.tokenizer_fingerprint)) {
        return BAD_INPUT("%s was made with another tokenizer (of %lld tokens) than %s (%lld); use "
                         "one tokenizer for the model and all of its data",
                         input->path, (long long)part->shard.vocab, tokenizer_name(tokenizer),
                         (long long)tokenizer_vocab(tokenizer));
    }
    part->layout.tokens = part->shard.tokens;
    corpus->fingerprint = hash_number(part->shard.content_hash, corpus->fingerprint);
    return STATUS_OK;
}

static Status add_part(Corpus *corpus, const Input *inputs, int64_t count,
                       const Encoding *encoding) {
    Part part = {.path = inputs->path, .kind = inputs->kind, .first = corpus->tokens};
    if (part.kind == INPUT_DOCUMENTS) {
        TRY(open_documents(corpus, inputs, count, encoding, &part));
    } else if (part.kind == INPUT_SHARD) {
        TRY(open_shard(corpus, inputs, encoding->tokenizer, &part));
    } else {
        TRY(bin_layout(inputs, encoding->token_bits, corpus->vocab, &part.layout));
    }
    if (part.layout.tokens > 0) {
        TRY(RESERVE(&corpus->parts, &corpus->part_capacity, corpus->part_count + 1));
        corpus->parts[corpus->part_count++] = part;
        corpus->tokens += part.layout.tokens;
        corpus->fingerprint = hash_number((uint64_t)corpus->tokens, corpus->fingerprint);
    }
    return STATUS_OK;
}

static Status drop_last_separator(Corpus *corpus, int32_t document_token) {
    if (corpus->tokens == 0 || corpus->parts[corpus->part_count - 1].kind == INPUT_BIN) {
        return STATUS_OK;
    }
    FrameReader reader = {0};
    int32_t last = NO_TOKEN;
    const Status status = corpus_read(corpus, &reader, corpus->tokens - 1, 1, &last);
    frame_reader_free(&reader);
    corpus->tokens -= last == document_token;
    return status;
}

static Status add_parts(Corpus *corpus, const InputList *inputs, const Encoding *encoding) {
    const Input *items = inputs->items;
    for (int64_t first = 0, end = 1; first < inputs->count; first = end++) {
        while (items[first].kind == INPUT_DOCUMENTS && end < inputs->count &&
               items[end].kind == INPUT_DOCUMENTS) {
            end++;
        }
        TRY(add_part(corpus, &items[first], end - first, encoding));
    }
    return drop_last_separator(corpus, encoding->document_token);
}

Status corpus_open(const InputList *inputs, const Encoding *encoding, Corpus **corpus) {
    TRY(ALLOCATE(corpus, 1));
    (*corpus)->vocab = encoding->vocab;
    const Status status = add_parts(*corpus, inputs, encoding);
    if (status != STATUS_OK) {
        corpus_close(*corpus);
        *corpus = NULL;
    }
    return status;
}

void corpus_close(Corpus *corpus) {
    if (corpus != NULL) {
        spool_free(&corpus->spool);
        free(corpus->parts);
        free(corpus);
    }
}

int64_t corpus_tokens(const Corpus *corpus) {
    return corpus->tokens;
}

uint64_t corpus_fingerprint(const Corpus *corpus) {
    return corpus->fingerprint;
}

static const Part *part_at(const Corpus *corpus, int64_t place) {
    int64_t low = 0;
    for (int64_t high = corpus->part_count; high - low > 1;) {
        const int64_t middle = (low + high) / 2;
        *(corpus->parts[middle].first <= place ? &low : &high) = middle;
    }
    return &corpus->parts[low];
}

static Status read_part(const Corpus *corpus, const Part *part, FrameReader *reader, int64_t first,
                        int64_t count, int32_t *ids) {
    if (part->kind == INPUT_SHARD) {
        return shard_read(part->path, &part->shard, reader, first, count, ids);
    }
    const BinLayout *layout = &part->layout;
    const int64_t offset = layout->offset + first * layout->token_bytes;
    const size_t size = (size_t)(count * layout->token_bytes);
    Buffer *stored = &reader->stored;
    stored->size = 0;
    TRY(buffer_reserve(stored, size));
    TRY(part->kind == INPUT_BIN ? disk_read_path(part->path, offset, size, stored->bytes)
                                : spool_read(&corpus->spool, offset, size, stored->bytes));
    tokens_unpack(stored->bytes, count, layout->token_bytes, ids);
    return STATUS_OK;
}

static Status check_ids(const Part *part, int64_t first, int64_t count, const int32_t *ids,
                        int64_t vocab) {
    uint32_t any_outside = 0;
    for (int64_t i = 0; i < count; i++) {
        any_outside |= (uint32_t)ids[i] >= (uint32_t)vocab;
    }
    if (!any_outside) {
        return STATUS_OK;
    }
    int64_t i = 0;
    while ((uint32_t)ids[i] < vocab) {
        i++;
    }
    const long long place = first + i;
    if (part->kind != INPUT_BIN) {
        return BAD_INPUT("%s: the id %u at token offset %lld is outside the vocabulary of %lld",
                         part->path, (uint32_t)ids[i], place, (long long)vocab);
    }
    return BAD_INPUT("%s: the id %u at token offset %lld (byte %lld) is outside the vocabulary of "
                     "%lld; check data.tokenizer, data.vocab_size and data.token_width",
                     part->path, (uint32_t)ids[i], place,
                     part->layout.offset + place * part->layout.token_bytes, (long long)vocab);
}

Status corpus_read(const Corpus *corpus, FrameReader *reader, int64_t first, int64_t count,
                   int32_t *ids) {
    for (int64_t done = 0; done < count;) {
        const Part *part = part_at(corpus, first + done);
        const int64_t skipped = first + done - part->first;
        const int64_t taken = min_i64(count - done, part->layout.tokens - skipped);
        TRY(read_part(corpus, part, reader, skipped, taken, ids + done));
        TRY(check_ids(part, skipped, taken, ids + done, corpus->vocab));
        done += taken;
    }
    return STATUS_OK;
}
