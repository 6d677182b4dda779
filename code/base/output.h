// The one rule for what a command may overwrite: nothing that it reads, and nothing that octet did
// not write unless the user says --force.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

// What may become of something that is in an output's place.
typedef enum {
    OCCUPANT_DISPOSABLE, // holds nothing, or only what the command makes again at no cost
    OCCUPANT_VALUABLE,   // goes only with --force
} Occupant;

typedef struct {
    const char *path;
    bool is_folder;
    bool force;

    // Looks at what is there, and refuses what even --force must not replace. Without one,
    // everything is valuable.
    Status (*judge)(const char *path, Occupant *occupant);
} Output;

// Changes nothing. Call it before the work, and again before the result takes its place.
Status output_check(const Output *output);

// Refuses an output that is this input under any name.
Status output_spare_input(const char *output, const char *input);

// Checks, and writes a file whole; a link is followed. A failure leaves nothing, not even the
// folders that were made for it.
Status output_write(const Output *output, const void *bytes, size_t size);
