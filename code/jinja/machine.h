// What a parse or a rendering runs on: its memory, its limits and its way out. All memory comes
// from one pool, so a failure simply jumps back to machine_run, and nothing here returns an error.
#pragma once

#include "jinja/jinja.h"

#include <setjmp.h>
#include <string.h>

typedef struct Block Block;

// Start from {0}.
typedef struct {
    jmp_buf exit;
    Status status;
    Block *blocks;
    char *room; // the unused end of the latest block
    size_t room_size, pool_size;
    int64_t steps;
    int depth;
    int line; // of the template, for messages
} Machine;

Status machine_run(Machine *machine, void (*work)(void *context), void *context);
void machine_free(Machine *machine);

_Noreturn void refuse(Machine *machine, const char *format, ...) PRINTF_LIKE(2);
void insist(Machine *machine, Status status); // leaves with any other status than STATUS_OK

void *machine_take(Machine *machine, size_t count, size_t element_bytes); // zeroed
#define TAKE(machine, type, count) ((type *)machine_take((machine), (size_t)(count), sizeof(type)))

void spend(Machine *machine, size_t steps);
void descend(Machine *machine); // a step too

static inline void ascend(Machine *machine) {
    machine->depth--;
}

// UTF-8, not terminated.
typedef struct {
    const char *bytes;
    size_t size;
} String;

// The arguments of a "%.*s" in a message.
#define SHOWN(string) (int)((string).size < 400 ? (string).size : 400), (string).bytes

static inline String string_of(const char *text) {
    return (String){text, strlen(text)};
}

static inline String substring(String string, size_t start, size_t end) {
    return (String){string.bytes + start, end - start};
}

static inline bool has_at(String string, size_t place, String part) {
    return part.size <= string.size - place &&
           memcmp(string.bytes + place, part.bytes, part.size) == 0;
}

static inline bool string_equal(String a, String b) {
    return a.size == b.size && has_at(a, 0, b);
}

static inline bool string_is(String string, const char *text) {
    return string_equal(string, string_of(text));
}

// Whether the name is one of some words, each of which has a space after it.
bool is_among(String name, const char *words);

// The character at `*place`, which moves past it.
int32_t next_character(String string, size_t *place);
bool is_space(int32_t character); // as Python has it

typedef enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 } Sides;

// Without those characters at its ends, or without white space if `characters` is NULL.
String stripped(String string, const String *characters, Sides sides);

// A growing string. Start from {machine}.
typedef struct {
    Machine *machine;
    char *bytes;
    size_t size, capacity;
} Writer;

void put(Writer *writer, String string);
void put_text(Writer *writer, const char *text);
void put_character(Writer *writer, int32_t character);
void put_format(Writer *writer, const char *format, ...) PRINTF_LIKE(2); // of under 64 bytes

static inline String written(const Writer *writer) {
    return (String){writer->bytes != NULL ? writer->bytes : "", writer->size};
}
