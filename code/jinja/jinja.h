// The part of Jinja that chat templates use, set up as transformers sets it up. What it lacks is
// refused by name. A template reaches nothing but its variables: no file, and not even the clock.
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

// The limits of one parse or one rendering.
enum {
    JINJA_MOST_DEPTH = 400, // of expressions, blocks, macro calls and values, together
    JINJA_MOST_STEPS = 20 * 1000 * 1000,
    JINJA_MOST_TEXT_BYTES = 64 << 20, // of the output, and of any string
    JINJA_MOST_MEMORY_BYTES = 512 << 20,
};

typedef struct Jinja Jinja; // never changes, so threads may share it

// The source must be UTF-8.
Status jinja_parse(const char *source, Jinja **template);
void jinja_destroy(Jinja *template); // accepts NULL

typedef struct {
    size_t start, end; // bytes
} JinjaSpan;

typedef struct {
    char *text; // terminated
    size_t size;
    JinjaSpan *generations; // what each {% generation %} block wrote straight into the text
    int64_t generation_count;
} JinjaOutput;

// `variables` is an object, and `now` is what strftime_now formats. Free the output even if this
// fails.
Status jinja_render(const Jinja *template, const json_t *variables, const struct tm *now,
                    JinjaOutput *output);
void jinja_output_free(JinjaOutput *output); // leaves it zeroed
