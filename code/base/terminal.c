#include "base/terminal.h"

#include "base/text.h"

#include <stdint.h>
#include <unistd.h>
#include <utf8proc.h>

enum { PIECE_BYTES = 1024 };

// Whether the character that starts the text is a control character that a terminal would obey.
static bool is_control(uint32_t code, Text text) {
    const bool is_layout = code == '\t' || code == '\n' || text_starts_with(text, text_of("\r\n"));
    return !is_layout && utf8proc_category((utf8proc_int32_t)code) == UTF8PROC_CATEGORY_CC;
}

size_t terminal_escape(const char *bytes, size_t size, char *shown) {
    size_t used = 0;
    for (size_t at = 0; at < size;) {
        const Text rest = {bytes + at, size - at};
        uint32_t code;
        const size_t length = utf8_decode(rest, &code);
        const bool control = is_control(code, rest);
        char escape[MOST_ESCAPE_BYTES + 1];
        size_t count = length;
        if (length == 0) {
            count = (size_t)snprintf(escape, sizeof escape, "\\x%02x", (uint8_t)bytes[at]);
        } else if (control) {
            count = (size_t)snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)code);
        }
        memcpy(shown + used, length == 0 || control ? escape : bytes + at, count);
        used += count;
        at += length > 0 ? length : 1;
    }
    return used;
}

// How many of the bytes are shown the same whatever follows them.
static size_t settled_prefix(const char *bytes, size_t size) {
    return size > 0 && bytes[size - 1] == '\r' ? size - 1 : utf8_complete_prefix(bytes, size);
}

bool terminal_write(const char *bytes, size_t size, FILE *stream) {
    while (size > 0) {
        char shown[MOST_ESCAPE_BYTES * PIECE_BYTES];
        const size_t piece = size > PIECE_BYTES ? settled_prefix(bytes, PIECE_BYTES) : size;
        const size_t count = terminal_escape(bytes, piece, shown);
        if (fwrite(shown, 1, count, stream) != count) {
            return false;
        }
        bytes += piece;
        size -= piece;
    }
    return true;
}

// A write may end within a character or a line end, whose start then waits for the next one.
typedef struct {
    FILE *terminal;
    char waiting[PIECE_BYTES];
    size_t waiting_size;
} Guard;

static ssize_t write_guarded(void *cookie, const char *bytes, size_t size) {
    Guard *guard = cookie;
    for (size_t done = 0; done < size;) {
        const size_t room = sizeof guard->waiting - guard->waiting_size;
        const size_t taken = size - done < room ? size - done : room;
        memcpy(guard->waiting + guard->waiting_size, bytes + done, taken);
        done += taken;
        const size_t held = guard->waiting_size + taken;
        const size_t settled = settled_prefix(guard->waiting, held);
        if (!terminal_write(guard->waiting, settled, guard->terminal)) {
            return 0;
        }
        guard->waiting_size = held - settled;
        memmove(guard->waiting, guard->waiting + settled, guard->waiting_size);
    }
    return fflush(guard->terminal) == 0 ? (ssize_t)size : 0;
}

// The GNU C library lets a program assign to `stdout`, so no command can forget to escape.
Status terminal_guard_stdout(void) {
    static Guard guard;
    if (!isatty(STDOUT_FILENO)) {
        return STATUS_OK;
    }
    FILE *guarded = fopencookie(&guard, "w", (cookie_io_functions_t){.write = write_guarded});
    if (guarded == NULL) {
        return FAILED("out of memory");
    }
    setlinebuf(guarded);
    guard.terminal = stdout;
    stdout = guarded;
    return STATUS_OK;
}
