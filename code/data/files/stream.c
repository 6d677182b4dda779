#include "data/files/stream.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "data/files/codec.h"
#include "data/files/inputs.h"

#include <sys/stat.h>

struct Stream {
    const Codec *codec;
    void *state;
    bool ended;
    StoredFile stored;
};

static Status read_plain(void *state, StoredFile *stored, size_t size, Buffer *out) {
    (void)state;
    TRY(stored_refill(stored));
    const Text part = text_head(stored->unread, size);
    stored_consume(stored, part.size);
    return buffer_append(out, part);
}

static const Codec PLAIN = {.read = read_plain};

// A '?' in a magic number stands for any byte.
static const struct {
    const char *suffix, *magic;
    const Codec *codec;
} PACKINGS[] = {
    {".gz", "\x1f\x8b", &GZIP_CODEC},
    {".xz", "\xfd\x37zXZ", &LIBARCHIVE_CODEC},
    {".bz2", "BZh?1AY&SY", &LIBARCHIVE_CODEC},
    {".bz2", "BZh?\x17rE8P\x90", &LIBARCHIVE_CODEC}, // of an empty file
    {".zst", "\x28\xb5\x2f\xfd", &ZSTD_CODEC},
    {".zstd", "?\x2a\x4d\x18", &ZSTD_CODEC}, // a skippable frame, as pzstd writes first
};

static bool has_magic(Text start, const char *magic) {
    for (size_t i = 0; magic[i] != '\0'; i++) {
        if (i == start.size || (magic[i] != '?' && magic[i] != start.bytes[i])) {
            return false;
        }
    }
    return true;
}

size_t unpacked_name_length(const char *path) {
    for (int64_t i = 0; i < COUNT_OF(PACKINGS); i++) {
        if (path_has_suffix(path, PACKINGS[i].suffix)) {
            return strlen(path) - strlen(PACKINGS[i].suffix);
        }
    }
    return strlen(path);
}

// By content alone: browsers unpack a download and leave its name.
static Status start(Stream *stream) {
    StoredFile *stored = &stream->stored;
    if (stored->file == NULL) {
        return path_unreadable(stored->name);
    }
    TRY(stored_refill(stored));
    for (int64_t i = 0; i < COUNT_OF(PACKINGS); i++) {
        if (has_magic(stored->unread, PACKINGS[i].magic)) {
            stream->codec = PACKINGS[i].codec;
            return stream->codec->open(stored, &stream->state);
        }
    }
    stream->codec = &PLAIN;
    const bool misnamed = stored->position > 0 && path_has_suffix(stored->name, ".zst");
    return misnamed ? BAD_INPUT("%s is not a zstd file", stored->name) : STATUS_OK;
}

Status stream_open(const char *path, Stream **stream) {
    TRY(ALLOCATE(stream, 1));
    (*stream)->stored.name = is_standard_input(path) ? "standard input" : path;
    (*stream)->stored.file = is_standard_input(path) ? stdin : fopen(path, "rbe");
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
    if (stream->state != NULL) {
        stream->codec->close(stream->state);
    }
    if (stream->stored.file != NULL && stream->stored.file != stdin) {
        fclose(stream->stored.file);
    }
    free(stream);
}

Status stream_read(Stream *stream, size_t size, Buffer *buffer) {
    TRY(buffer_reserve(buffer, size));
    for (const size_t end = buffer->size + size; buffer->size < end && !stream->ended;) {
        const size_t before = buffer->size;
        TRY(stream->codec->read(stream->state, &stream->stored, end - before, buffer));
        stream->ended = buffer->size == before;
    }
    return STATUS_OK;
}

const char *stream_name(const Stream *stream) {
    return stream->stored.name;
}

int64_t stream_position(const Stream *stream) {
    return stream->stored.position - (int64_t)stream->stored.unread.size;
}

int stream_plain_file(const Stream *stream) {
    const int descriptor = fileno(stream->stored.file);
    struct stat info;
    const bool is_regular = fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode);
    return stream->codec == &PLAIN && is_regular ? descriptor : -1;
}
