// Names of repositories on the Hugging Face hub: hf:ORG/NAME[@REVISION].
#pragma once

#include "base/error.h"

#include <stdbool.h>

#define HUB_PREFIX "hf:"
#define HUB_NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-."

enum { MOST_NAME_PART = 96, MOST_REVISION = 200, SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

// Both are safe as relative paths.
typedef struct {
    char repository[2 * MOST_NAME_PART + 2]; // ORG/NAME
    char revision[MOST_REVISION + 1];        // a branch, a tag or a commit; "main" if none is given
} HubName;

bool is_hub_name(const char *text); // by its prefix alone; accepts NULL
Status hub_name_parse(const char *text, HubName *name);

bool is_hash(const char *text, int digits); // in lower-case hexadecimal

static inline bool is_commit(const char *revision) {
    return is_hash(revision, SHA1_DIGITS);
}

// Whether `pinned` names a commit that `asked` may have stood for. Either may be any text, or NULL.
bool hub_name_covers(const char *asked, const char *pinned);

// Passes on the outcome of opening `path`. If that is absent and looks like ORG/NAME, the error
// gains a hint.
Status with_hub_hint(const char *path, Status status);
