// Results that take long to work out, kept between commands in $XDG_CACHE_HOME/octet, or else in
// ~/.cache/octet. Any may be deleted at any time, so neither function can fail.
#pragma once

#include <jansson.h>
#include <stdint.h>

// `key` is a hash of all that the result depends on. Gives an object to release, or NULL.
json_t *memo_recall(const char *kind, uint64_t key);
void memo_keep(const char *kind, uint64_t key, const json_t *object);
