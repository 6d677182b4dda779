#include "data/corpus.h"

#include "base/disk.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/spool.h"
#include "data/files/bin.h"
#include "data/tokenize.h"

// A token file, or a run of document files.
typedef struct {
    const char *path;
    InputKind kind;
    int64_t first;        // its first token's place in the corpus
    BinLayout layout;     // in its file or in the spool; of a shard, only the count
    int64_t marks_offset; // of documents
    ShardHeader shard;
} Part;

struct Corpus {
    int64_t vocab, tokens;
    Edges edges;
    Part *parts; // none of them empty
    int64_t part_count, part_capacity;
    Spool spool; // the tokens of all documents
    Spool marks; // a bit for each of them: TOKEN_IS_FIRST
    int64_t spooled_bytes, mark_bytes;
    int32_t last_spooled;
    uint64_t fingerprint;
};

typedef struct {
    Corpus *corpus;
    Buffer packed;
    uint8_t bits; // of the marks that do not fill a byte yet
    int bit_count;
} Spooling;

static Status spool_marks(Spooling *spooling, const int32_t *ids, int64_t count) {
    Buffer *packed = &spooling->packed;
    packed->size = 0;
    TRY(buffer_reserve(packed, (size_t)count / 8 + 1));
    for (int64_t i = 0; i < count; i++) {
        spooling->bits |= (uint8_t)(((ids[i] & TOKEN_IS_FIRST) != 0) << spooling->bit_count);
        if (++spooling->bit_count == 8) {
            packed->bytes[packed->size++] = (char)spooling->bits;
            spooling->bits = 0;
            spooling->bit_count = 0;
        }
    }
    spooling->corpus->mark_bytes += (int64_t)packed->size;
    return spool_append(&spooling->corpus->marks, buffer_text(packed));
}

static Status spool_tokens(void *context, const int32_t *ids, int64_t count) {
    Spooling *spooling = context;
    Corpus *corpus = spooling->corpus;
    Buffer *packed = &spooling->packed;
    TRY(spool_marks(spooling, ids, count));
    corpus->last_spooled = ids[count - 1];
    packed->size = 0;
    TRY(tokens_pack(ids, count, packed_token_bytes(corpus->vocab), packed));
    corpus->spooled_bytes += (int64_t)packed->size;
    // A polynomial in the ids, which unlike a chain of hashes ignores how they were cut in chunks.
    uint64_t fingerprint = corpus->fingerprint;
    for (int64_t i = 0; i < count; i++) {
        fingerprint = (fingerprint + (uint64_t)(ids[i] & TOKEN_ID_MASK)) * 0x9e3779b97f4a7c15U;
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
    part->marks_offset = corpus->mark_bytes;
    Status status = documents_tokenize(&documents, encoding->edges,
                                       &(TokenSink){&spooling, spool_tokens}, &totals);
    if (status == STATUS_OK) {
        status = spool_marks(&spooling, (const int32_t[7]){0}, 7); // fills the last byte
    }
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

static bool has_marks(const Part *part) {
    return part->kind == INPUT_DOCUMENTS ||
           (part->kind == INPUT_SHARD && shard_has_marks(&part->shard));
}

Status corpus_drop_last_end(Corpus *corpus) {
    const Part *part = corpus->tokens > 0 ? &corpus->parts[corpus->part_count - 1] : NULL;
    if (part == NULL || part->kind == INPUT_BIN) {
        return STATUS_OK;
    }
    int32_t last = corpus->last_spooled;
    if (part->kind == INPUT_SHARD) {
        FrameReader reader = {0};
        const Status status = corpus_read(corpus, &reader, corpus->tokens - 1, 1, &last);
        frame_reader_free(&reader);
        TRY(status);
    }
    corpus->tokens -= has_marks(part) ? (last & TOKEN_IS_APPENDED) != 0
                                      : (last & TOKEN_ID_MASK) == corpus->edges.end;
    return STATUS_OK;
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
    return STATUS_OK;
}

Status corpus_open(const InputList *inputs, const Encoding *encoding, Corpus **corpus) {
    TRY(ALLOCATE(corpus, 1));
    (*corpus)->vocab = encoding->vocab;
    (*corpus)->edges = encoding->edges;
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
        spool_free(&corpus->marks);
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

static Status add_spooled_marks(const Corpus *corpus, const Part *part, Buffer *bits, int64_t first,
                                int64_t count, int32_t *ids) {
    const int64_t skipped = first % 8;
    const size_t size = (size_t)ceil_div(skipped + count, 8);
    bits->size = 0;
    TRY(buffer_reserve(bits, size));
    TRY(spool_read(&corpus->marks, part->marks_offset + first / 8, size, bits->bytes));
    for (int64_t i = 0, bit = skipped; i < count; i++, bit++) {
        ids[i] |= ((uint8_t)bits->bytes[bit / 8] >> bit % 8) & 1 ? TOKEN_IS_FIRST : 0;
    }
    return STATUS_OK;
}

// Of tokens that lie in one frame, if they are a shard's.
static Status add_marks(const Corpus *corpus, const Part *part, FrameReader *reader, int64_t first,
                        int64_t count, int32_t *ids) {
    if (part->kind == INPUT_DOCUMENTS) {
        return add_spooled_marks(corpus, part, &reader->stored, first, count, ids);
    }
    if (has_marks(part)) {
        shard_add_marks(reader, first, count, ids);
    }
    if (!has_marks(part) || corpus->edges.rule != EDGES_ROWS) {
        edges_mark(corpus->edges.end, ids, count);
    }
    return STATUS_OK;
}

Status corpus_read(const Corpus *corpus, FrameReader *reader, int64_t first, int64_t count,
                   int32_t *ids) {
    for (int64_t done = 0; done < count;) {
        const Part *part = part_at(corpus, first + done);
        const int64_t skipped = first + done - part->first;
        const int64_t frame = part->kind == INPUT_SHARD ? part->shard.frame_tokens : INT64_MAX;
        const int64_t taken =
            min_i64(min_i64(count - done, part->layout.tokens - skipped), frame - skipped % frame);
        TRY(read_part(corpus, part, reader, skipped, taken, ids + done));
        TRY(check_ids(part, skipped, taken, ids + done, corpus->vocab));
        TRY(add_marks(corpus, part, reader, skipped, taken, ids + done));
        done += taken;
    }
    return STATUS_OK;
}
