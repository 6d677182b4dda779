#include "data/chunks.h"

#include "base/file.h"
#include "base/size.h"
#include "data/jsonl.h"

#include <stdlib.h>

enum {
    CUT_REACH = 4096,            // text is cut this near the end of what has been read, if possible
    MOST_LINE_BYTES = 256 << 20, // in JSONL
};

#define MAGIC(bytes)                                                                               \
    { bytes, sizeof(bytes) - 1 }

// Files that would train as gibberish if read as text. Longer marks come before their prefixes.
static const struct {
    Text magic;
    const char *what;
} NOT_TEXT[] = {
    {MAGIC("\xff\xfe\0\0"), "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
    {MAGIC("\0\0\xfe\xff"), "UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`"},
    {MAGIC("\xff\xfe"), "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"},
    {MAGIC("\xfe\xff"), "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"},
    {MAGIC("\x1f\x8b\x08"), "packed with gzip; unpack it, or repack it with zstd"},
    {MAGIC("\xfd\x37zXZ\0"), "packed with xz; unpack it, or repack it with zstd"},
    {MAGIC("BZh91AY&SY"), "packed with bzip2; unpack it, or repack it with zstd"},
    {MAGIC("PK\x03\x04"), "a zip archive; unpack it"},
    {MAGIC("PAR1\x15"), "Parquet; convert it to JSONL, as doc/data.md shows"},
    {MAGIC("\x93NUMPY"), "a NumPy .npy file; write the array to a .bin file with tofile()"},
    {MAGIC("%PDF-"), "a PDF; extract its text"},
};

// Without a byte-order mark, UTF-16 in a Latin script shows as a zero in every second byte.
static bool alternates_with_zeros(Text start) {
    const size_t size = (start.size < 32 ? start.size : 32) & ~(size_t)1;
    for (size_t i = 1; i < size; i++) {
        if ((start.bytes[i] == 0) == (start.bytes[i - 1] == 0)) {
            return false;
        }
    }
    return size >= 8;
}

static Status check_is_text(Text start, const char *name) {
    for (int64_t i = 0; i < COUNT_OF(NOT_TEXT); i++) {
        if (text_starts_with(start, NOT_TEXT[i].magic)) {
            return BAD_INPUT("%s is %s", name, NOT_TEXT[i].what);
        }
    }
    if (alternates_with_zeros(start)) {
        return BAD_INPUT("%s is UTF-16, or 16-bit tokens; convert text to UTF-8, and give token "
                         "files names that end in .bin",
                         name);
    }
    return STATUS_OK;
}

static bool named_as_jsonl(const char *path) {
    return is_standard_input(path) || path_has_suffix(path, ".jsonl") ||
           path_has_suffix(path, ".jsonl.zst") || path_has_suffix(path, ".ndjson") ||
           path_has_suffix(path, ".ndjson.zst");
}

static Status open_next(Chunker *chunker) {
    const char *path = chunker->inputs[chunker->opened++].path;
    Buffer *pending = &chunker->pending;
    TRY(stream_open(path, &chunker->stream));
    TRY(stream_read(chunker->stream, CHUNK_BYTES, pending));
    TRY(check_is_text(buffer_text(pending), stream_name(chunker->stream)));
    const Text start = text_without_byte_order_mark(buffer_text(pending));
    memmove(pending->bytes, start.bytes, start.size);
    pending->size = start.size;
    chunker->line = 1;
    chunker->is_jsonl = named_as_jsonl(path);
    if (chunker->is_jsonl || path_has_suffix(path, ".txt") || path_has_suffix(path, ".txt.zst")) {
        return STATUS_OK;
    }
    return starts_like_jsonl(buffer_text(pending), chunker->fields, &chunker->is_jsonl);
}

// A cut after `from` that leaves something behind it, or 0.
static Status find_cut(const Chunker *chunker, size_t from, size_t *cut) {
    const Text text = buffer_text(&chunker->pending);
    if (chunker->is_jsonl) {
        const char *newline = memrchr(text.bytes + from, '\n', text.size - 1 - from);
        *cut = newline != NULL ? (size_t)(newline - text.bytes) + 1 : 0;
        return STATUS_OK;
    }
    if (chunker->splitter == NULL) {
        *cut = text.size - 1;
        return STATUS_OK;
    }
    TRY(splitter_find_cut(chunker->splitter, text, text.size - CUT_REACH, cut));
    return *cut == 0 ? splitter_find_cut(chunker->splitter, text, from, cut) : STATUS_OK;
}

// Reads on until there is a cut, which is the end of `pending` if the file ends.
static Status read_to_cut(Chunker *chunker, size_t *cut) {
    Buffer *pending = &chunker->pending;
    size_t searched = 0;
    for (*cut = 0; *cut == 0; searched = pending->size - 1) {
        if (pending->size < searched + CHUNK_BYTES / 2) {
            const size_t wanted = pending->size + CHUNK_BYTES;
            TRY(stream_read(chunker->stream, CHUNK_BYTES, pending));
            if (pending->size < wanted) {
                *cut = pending->size;
                break;
            }
        }
        TRY(find_cut(chunker, searched, cut));
        if (*cut == 0 && chunker->is_jsonl && pending->size > MOST_LINE_BYTES) {
            return BAD_INPUT("%s:%lld: the line is over the limit of %d MiB",
                             stream_name(chunker->stream), (long long)chunker->line,
                             MOST_LINE_BYTES >> 20);
        }
    }
    return STATUS_OK;
}

static int64_t count_newlines(Text text) {
    int64_t count = 0;
    for (size_t i = 0; i < text.size; i++) {
        count += text.bytes[i] == '\n';
    }
    return count;
}

// The chunk takes the pending buffer, and its old one gets what lies after the cut.
static Status hand_over(Chunker *chunker, size_t cut, Chunk *chunk) {
    const Buffer spare = chunk->text;
    const Text read = buffer_text(&chunker->pending);
    *chunk = (Chunk){.text = chunker->pending,
                     .name = stream_name(chunker->stream),
                     .is_jsonl = chunker->is_jsonl,
                     .first_line = chunker->line,
                     .ends_file = cut == read.size};
    chunk->text.size = cut;
    chunker->pending = spare;
    chunker->line += chunk->is_jsonl ? count_newlines(buffer_text(&chunk->text)) : 0;
    return buffer_append(&chunker->pending, text_slice(read, cut, read.size));
}

Status chunker_next(Chunker *chunker, Chunk *chunk) {
    chunk->text.size = 0;
    while (chunk->text.size == 0 &&
           (chunker->stream != NULL || chunker->opened < chunker->input_count)) {
        if (chunker->stream == NULL) {
            TRY(open_next(chunker));
        }
        size_t cut;
        TRY(read_to_cut(chunker, &cut));
        TRY(hand_over(chunker, cut, chunk));
        if (chunk->ends_file) {
            chunker->finished_bytes = chunker_position(chunker);
            stream_close(chunker->stream);
            chunker->stream = NULL;
        }
    }
    return STATUS_OK;
}

int64_t chunker_position(const Chunker *chunker) {
    return chunker->finished_bytes +
           (chunker->stream != NULL ? stream_position(chunker->stream) : 0);
}

void chunker_free(Chunker *chunker) {
    stream_close(chunker->stream);
    free(chunker->pending.bytes);
}
