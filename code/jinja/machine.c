#include "jinja/machine.h"

#include "base/memory.h"
#include "base/size.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

// Under AddressSanitizer each piece is a block of its own, so that overruns are seen.
#ifdef OCTET_SANITIZE
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 16 << 10 };
#endif

struct Block {
    Block *earlier;
    alignas(max_align_t) char bytes[];
};

Status machine_run(Machine *machine, void (*work)(void *context), void *context) {
    if (setjmp(machine->exit) == 0) {
        work(context);
    }
    return machine->status;
}

void machine_free(Machine *machine) {
    while (machine->blocks != NULL) {
        Block *block = machine->blocks;
        machine->blocks = block->earlier;
        free(block);
    }
}

_Noreturn static void leave(Machine *machine, Status status) {
    machine->status = status;
    longjmp(machine->exit, 1);
}

void insist(Machine *machine, Status status) {
    if (status != STATUS_OK) {
        leave(machine, status);
    }
}

void refuse(Machine *machine, const char *format, ...) {
    char cause[600];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    leave(machine, BAD_INPUT("line %d: %s", machine->line, cause));
}

void *machine_take(Machine *machine, size_t count, size_t element_bytes) {
    const size_t alignment = alignof(max_align_t);
    if (count > (JINJA_MOST_MEMORY_BYTES - machine->pool_size) / element_bytes) {
        refuse(machine, "it is over the limit of %d MiB of memory", JINJA_MOST_MEMORY_BYTES >> 20);
    }
    const size_t size = (size_max(count * element_bytes, 1) + alignment - 1) & ~(alignment - 1);
    machine->pool_size = size_min(machine->pool_size + size, JINJA_MOST_MEMORY_BYTES);
    if (size > machine->room_size) {
        const size_t block_size = size_max(size, BLOCK_BYTES);
        Block *block = memory_zeroed(1, sizeof(Block) + block_size);
        if (block == NULL) {
            leave(machine, STATUS_FAILED);
        }
        block->earlier = machine->blocks;
        machine->blocks = block;
        machine->room = block->bytes;
        machine->room_size = block_size;
    }
    machine->room += size;
    machine->room_size -= size;
    return machine->room - size;
}

void spend(Machine *machine, size_t steps) {
    if (steps > (size_t)(JINJA_MOST_STEPS - machine->steps)) {
        refuse(machine, "it is over the limit of %d steps", JINJA_MOST_STEPS);
    }
    machine->steps += (int64_t)steps;
}

void descend(Machine *machine) {
    spend(machine, 1);
    if (++machine->depth > JINJA_MOST_DEPTH) {
        refuse(machine, "it is over the limit of %d levels of nesting", JINJA_MOST_DEPTH);
    }
}

bool is_among(String name, const char *words) {
    for (const char *end; (end = strchr(words, ' ')) != NULL; words = end + 1) {
        if (string_equal(name, (String){words, (size_t)(end - words)})) {
            return true;
        }
    }
    return false;
}

int32_t next_character(String string, size_t *place) {
    int32_t character = 0;
    const ssize_t size = utf8proc_iterate((const uint8_t *)string.bytes + *place,
                                          (ssize_t)(string.size - *place), &character);
    *place += size > 0 ? (size_t)size : 1;
    return size > 0 ? character : 0xfffd;
}

bool is_space(int32_t character) {
    const int kind = utf8proc_get_property(character)->bidi_class;
    return kind == UTF8PROC_BIDI_CLASS_WS || kind == UTF8PROC_BIDI_CLASS_B ||
           kind == UTF8PROC_BIDI_CLASS_S || utf8proc_category(character) == UTF8PROC_CATEGORY_ZS;
}

static bool is_stripped(String character, const String *characters) {
    size_t place = 0;
    return characters != NULL ? memmem(characters->bytes, characters->size, character.bytes,
                                       character.size) != NULL
                              : is_space(next_character(character, &place));
}

String stripped(String string, const String *characters, Sides sides) {
    while ((sides & SIDE_LEFT) != 0 && string.size > 0) {
        size_t end = 0;
        next_character(string, &end);
        if (!is_stripped(substring(string, 0, end), characters)) {
            break;
        }
        string = substring(string, end, string.size);
    }
    while ((sides & SIDE_RIGHT) != 0 && string.size > 0) {
        size_t start = string.size - 1;
        while (start > 0 && (string.bytes[start] & 0xc0) == 0x80) {
            start--;
        }
        if (!is_stripped(substring(string, start, string.size), characters)) {
            break;
        }
        string.size = start;
    }
    return string;
}

void put(Writer *writer, String string) {
    Machine *machine = writer->machine;
    if (string.size > JINJA_MOST_TEXT_BYTES - writer->size) {
        refuse(machine, "it is over the limit of %d MiB of text", JINJA_MOST_TEXT_BYTES >> 20);
    }
    if (writer->bytes == NULL || string.size > writer->capacity - writer->size) {
        writer->capacity = size_max(writer->size + string.size, 2 * writer->capacity);
        writer->bytes =
            memcpy(TAKE(machine, char, writer->capacity), written(writer).bytes, writer->size);
    }
    memcpy(writer->bytes + writer->size, string.bytes, string.size);
    writer->size += string.size;
}

void put_text(Writer *writer, const char *text) {
    put(writer, string_of(text));
}

void put_character(Writer *writer, int32_t character) {
    uint8_t bytes[4];
    put(writer, (String){(const char *)bytes, (size_t)utf8proc_encode_char(character, bytes)});
}

void put_format(Writer *writer, const char *format, ...) {
    char text[64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    put_text(writer, text);
}
