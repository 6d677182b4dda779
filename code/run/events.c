// A file is a list of records: the payload's size, its checksum, the payload, and its checksum.
// A payload is the protocol buffer `Event` of TensorBoard's event.proto.
#include "run/events.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/run_files.h"
#include "base/size.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are written as they lie");

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };

// Field numbers, by message.
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_VERSION = 3, EVENT_SUMMARY = 5, EVENT_SESSION = 7 };
enum { SESSION_STATUS = 1, SUMMARY_VALUE = 1, METADATA_PLUGIN = 1, PLUGIN_NAME = 1 };
enum { VALUE_TAG = 1, VALUE_NUMBER = 2, VALUE_TENSOR = 8, VALUE_METADATA = 9 };
enum { TENSOR_TYPE = 1, TENSOR_STRING = 8 };

enum { SESSION_START = 1, TYPE_STRING = 7 };

enum {
    HEAD_BYTES = 12,  // of a record, before its payload
    FRAME_BYTES = 16, // of a record, beside its payload
    STEP_OFFSET = 10, // in our payloads: after the time, and the step's own key
    SMALL_BYTES = 256 // room for any event, apart from its text
};

// A message is built from its end, so that the size of each part is known before its key.
typedef struct {
    char *start, *end;
} Message;

static void prepend(Message *message, const void *bytes, size_t size) {
    message->start -= size;
    memcpy(message->start, bytes, size);
}

static void prepend_varint(Message *message, uint64_t number) {
    uint8_t bytes[10];
    size_t size = 0;
    do {
        bytes[size++] = (uint8_t)((number & 0x7f) | (number > 0x7f ? 0x80 : 0));
        number >>= 7;
    } while (number > 0);
    prepend(message, bytes, size);
}

static void prepend_key(Message *message, int field, int wire) {
    prepend_varint(message, (uint64_t)(field << 3 | wire));
}

static void prepend_number(Message *message, int field, uint64_t number) {
    prepend_varint(message, number);
    prepend_key(message, field, WIRE_VARINT);
}

// Makes one field of all that lies before `end`.
static void enclose(Message *message, int field, const char *end) {
    prepend_varint(message, (uint64_t)(end - message->start));
    prepend_key(message, field, WIRE_BYTES);
}

static void prepend_string(Message *message, int field, const char *string) {
    const char *end = message->start;
    prepend(message, string, strlen(string));
    enclose(message, field, end);
}

// CRC-32C, masked as the format asks. Records are too small to be worth a table.
static uint32_t checksum(const void *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++) {
            crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
        }
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8;
}

static void write_checked(FILE *stream, const void *bytes, size_t size) {
    const uint32_t sum = checksum(bytes, size);
    fwrite(bytes, 1, size, stream);
    fwrite(&sum, sizeof sum, 1, stream);
}

static void write_event(FILE *stream, int64_t step, Message event) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const double time = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
    prepend_number(&event, EVENT_STEP, (uint64_t)step);
    prepend(&event, &time, sizeof time);
    prepend_key(&event, EVENT_TIME, WIRE_64_BITS);
    const uint64_t size = (uint64_t)(event.end - event.start);
    write_checked(stream, &size, sizeof size);
    write_checked(stream, event.start, size);
}

static void write_value(FILE *stream, int64_t step, const char *tag, Message value) {
    prepend_string(&value, VALUE_TAG, tag);
    enclose(&value, SUMMARY_VALUE, value.end);
    enclose(&value, EVENT_SUMMARY, value.end);
    write_event(stream, step, value);
}

void events_begin(FILE *stream, int64_t step) {
    char room[SMALL_BYTES];
    Message version = {room + sizeof room, room + sizeof room};
    Message session = version;
    prepend_string(&version, EVENT_VERSION, "brain.Event:2");
    write_event(stream, 0, version);
    prepend_number(&session, SESSION_STATUS, SESSION_START);
    enclose(&session, EVENT_SESSION, session.end);
    write_event(stream, step + 1, session);
}

void events_scalar(FILE *stream, int64_t step, const char *tag, double value) {
    char room[SMALL_BYTES];
    Message message = {room + sizeof room, room + sizeof room};
    const float number = (float)value;
    prepend(&message, &number, sizeof number);
    prepend_key(&message, VALUE_NUMBER, WIRE_32_BITS);
    write_value(stream, step, tag, message);
}

// TensorBoard reads text as Markdown, where an indented block stands for itself.
static const char INDENT[] = "    ";

static void prepend_indented(Message *message, const char *text, size_t size) {
    for (size_t i = size; i-- > 0;) {
        if (text[i] == '\n' || text[i] == '\r') {
            prepend(message, INDENT, strlen(INDENT));
        }
        prepend(message, &text[i], 1);
    }
    prepend(message, INDENT, strlen(INDENT));
}

Status events_text(FILE *stream, int64_t step, const char *tag, const char *text, size_t size) {
    const int64_t bytes = (int64_t)(size * sizeof INDENT) + SMALL_BYTES;
    char *room;
    TRY(ALLOCATE(&room, bytes));
    Message message = {room + bytes, room + bytes};
    prepend_string(&message, PLUGIN_NAME, "text");
    enclose(&message, METADATA_PLUGIN, message.end);
    enclose(&message, VALUE_METADATA, message.end);
    const char *tensor_end = message.start;
    prepend_indented(&message, text, size);
    enclose(&message, TENSOR_STRING, tensor_end);
    prepend_number(&message, TENSOR_TYPE, TYPE_STRING);
    enclose(&message, VALUE_TENSOR, tensor_end);
    write_value(stream, step, tag, message);
    free(room);
    return STATUS_OK;
}

static bool is_intact(const char *bytes, size_t size) {
    const uint32_t sum = checksum(bytes, size);
    return memcmp(bytes + size, &sum, sizeof sum) == 0;
}

static uint64_t step_of(const char *payload, size_t size) {
    uint64_t step = 0;
    for (size_t i = STEP_OFFSET, shift = 0; i < size && shift < 64; i++, shift += 7) {
        step |= (uint64_t)(payload[i] & 0x7f) << shift;
        if ((payload[i] & 0x80) == 0) {
            break;
        }
    }
    return step;
}

// The size of the file up to its first record that is damaged, or is later than `step`.
static size_t size_through(MappedFile file, int64_t step) {
    size_t end = 0;
    while (file.size - end >= FRAME_BYTES) {
        const char *payload = file.bytes + end + HEAD_BYTES;
        uint64_t size;
        memcpy(&size, file.bytes + end, sizeof size);
        if (!is_intact(file.bytes + end, sizeof size) || size > file.size - end - FRAME_BYTES ||
            !is_intact(payload, size) || step_of(payload, size) > (uint64_t)step) {
            break;
        }
        end += size + FRAME_BYTES;
    }
    return end;
}

static Status rewind_file(const char *folder, const char *name, int64_t step) {
    char *path;
    TRY(path_join(folder, name, &path));
    MappedFile file;
    Status status = file_map(path, &file);
    const size_t size = size_through(file, step);
    if (size < file.size && truncate(path, (off_t)size) != 0) {
        status = FAILED("cannot write %s: %s", path, strerror(errno));
    }
    file_unmap(&file);
    free(path);
    return status;
}

typedef struct {
    char text[64];
} FileName;

static FileName file_name(int64_t time) {
    FileName name;
    snprintf(name.text, sizeof name.text, EVENTS_PREFIX "%010" PRId64 EVENTS_SUFFIX, time);
    return name;
}

// The time in the name of one of our files, and otherwise 0.
static int64_t time_in(const char *name) {
    const bool prefixed = strncmp(name, EVENTS_PREFIX, strlen(EVENTS_PREFIX)) == 0;
    const int64_t time = prefixed ? strtoll(name + strlen(EVENTS_PREFIX), NULL, 10) : 0;
    return time < INT64_MAX && strcmp(name, file_name(time).text) == 0 ? time : 0;
}

// Readers take files in the order of their names, so the next is last whatever the clock says.
Status events_rewind(const char *folder, int64_t step, char **path) {
    DIR *listing = opendir(folder);
    if (listing == NULL) {
        return BAD_INPUT("cannot read %s: %s", folder, strerror(errno));
    }
    int64_t next = time(NULL);
    Status status = STATUS_OK;
    for (struct dirent *entry; status == STATUS_OK && (entry = readdir(listing)) != NULL;) {
        const int64_t began = time_in(entry->d_name);
        if (began > 0) {
            next = max_i64(next, began + 1);
            status = rewind_file(folder, entry->d_name, step);
        }
    }
    closedir(listing);
    TRY(status);
    return path_join(folder, file_name(next).text, path);
}
