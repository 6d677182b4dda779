// Split patterns. Hugging Face runs them on Oniguruma, and we on PCRE2.
#pragma once

#include "base/text.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

// Refuses any construct that the two engines read differently.
Status pattern_compile(const char *pattern, pcre2_code **code);

// What one thread needs to run patterns.
typedef struct {
    pcre2_match_data *data;
    pcre2_match_context *context;
} Matcher;

Status matcher_create(Matcher *matcher);
void matcher_destroy(Matcher *matcher);

typedef struct {
    size_t start, end;
} Match;

// The first match at or after `from`, or an empty one at the text's end. The text must be valid
// UTF-8.
Status matcher_find(const Matcher *matcher, const pcre2_code *code, Text text, size_t from,
                    Match *match);
