#include "tokenizer/pattern.h"

#include "base/memory.h"
#include "base/size.h"

#include <ctype.h>

// Oniguruma's \s. PCRE2's own also takes U+180E.
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

enum { LEAST_EFFORT = 100000, EFFORT_PER_BYTE = 64 }; // in PCRE2's steps

typedef struct {
    char text[128];
} Explanation;

static Explanation explain(int error) {
    Explanation explanation = {""};
    pcre2_get_error_message(error, (PCRE2_UCHAR *)explanation.text, sizeof explanation.text);
    return explanation;
}

static bool is_one_of(char character, const char *set) {
    return character != '\0' && strchr(set, character) != NULL;
}

// Whether the construct at `at` may mean something else to PCRE2: class operators, anchors, flags
// other than i, `{n,m}+` and `{,m}`, and escapes such as \w, \b and \h.
static bool is_foreign(const char *at, bool in_class, bool after_count) {
    if (at[0] == '\\') {
        return isalnum((unsigned char)at[1]) &&
               !is_one_of(at[1], in_class ? "pPsdrntf" : "pPsSdDrntf");
    }
    if (in_class) {
        return at[0] == '[' || (at[0] == '&' && at[1] == '&');
    }
    if (at[0] == '(' && at[1] == '?') {
        return !is_one_of(at[2], ":=!<>") && strncmp(at, "(?i:", 4) != 0;
    }
    return is_one_of(at[0], "^$") || strncmp(at, "{,", 2) == 0 || strncmp(at, "(*", 2) == 0 ||
           (after_count && is_one_of(at[0], "+?"));
}

static Status translate(const char *pattern, Buffer *out) {
    bool in_class = false;
    for (const char *at = pattern; *at != '\0';) {
        const bool after_count =
            at - pattern >= 2 && at[-1] == '}' && is_one_of(at[-2], "0123456789,");
        if (is_foreign(at, in_class, after_count)) {
            return BAD_INPUT("\"%.2s\" in the split pattern %s is not supported", at, pattern);
        }
        const Text piece = {at, at[0] == '\\' && at[1] != '\0' ? 2 : 1};
        if (text_starts_with(piece, text_of("\\s"))) {
            TRY(buffer_append(out, text_of(in_class ? WHITE_SPACE : "[" WHITE_SPACE "]")));
        } else if (text_starts_with(piece, text_of("\\S"))) {
            TRY(buffer_append(out, text_of("[^" WHITE_SPACE "]")));
        } else {
            TRY(buffer_append(out, piece));
        }
        in_class = at[0] == '[' || (in_class && at[0] != ']');
        at += piece.size;
    }
    return STATUS_OK;
}

static Status compile(Text translated, const char *pattern, pcre2_code **code) {
    int error;
    size_t offset;
    *code = pcre2_compile((PCRE2_SPTR)translated.bytes, translated.size, PCRE2_UTF | PCRE2_UCP,
                          &error, &offset, NULL);
    if (*code == NULL && error == PCRE2_ERROR_HEAP_FAILED) {
        return FAILED("out of memory");
    }
    if (*code == NULL) {
        return BAD_INPUT("the split pattern %s is not valid: %s", pattern, explain(error).text);
    }
    uint32_t matches_nothing = 0;
    pcre2_pattern_info(*code, PCRE2_INFO_MATCHEMPTY, &matches_nothing);
    if (matches_nothing) {
        pcre2_code_free(*code);
        *code = NULL;
        return BAD_INPUT("the split pattern %s can match empty text, which is not supported",
                         pattern);
    }
    pcre2_jit_compile(*code, PCRE2_JIT_COMPLETE); // where this fails, the interpreter runs
    return STATUS_OK;
}

Status pattern_compile(const char *pattern, pcre2_code **code) {
    Buffer translated = {0};
    Status status = translate(pattern, &translated);
    if (status == STATUS_OK) {
        status = compile(buffer_text(&translated), pattern, code);
    }
    free(translated.bytes);
    return status;
}

Status matcher_create(Matcher *matcher) {
    *matcher = (Matcher){pcre2_match_data_create(1, NULL), pcre2_match_context_create(NULL)};
    if (matcher->data == NULL || matcher->context == NULL) {
        matcher_destroy(matcher);
        return FAILED("out of memory");
    }
    return STATUS_OK;
}

void matcher_destroy(Matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
}

Status matcher_find(const Matcher *matcher, const pcre2_code *code, Text text, size_t from,
                    Match *match) {
    // A word may be megabytes long, but a pattern that backtracks without end must not hang a run.
    const int64_t effort = LEAST_EFFORT + EFFORT_PER_BYTE * (int64_t)(text.size - from);
    pcre2_set_match_limit(matcher->context, (uint32_t)min_i64(effort, UINT32_MAX));
    const PCRE2_SPTR subject = (PCRE2_SPTR)text.bytes;
    int result =
        pcre2_jit_match(code, subject, text.size, from, 0, matcher->data, matcher->context);
    // Either there is no compiled code, or its stack is too small.
    if (result < PCRE2_ERROR_NOMATCH && result != PCRE2_ERROR_MATCHLIMIT) {
        result = pcre2_match(code, subject, text.size, from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT,
                             matcher->data, matcher->context);
    }
    if (result == PCRE2_ERROR_MATCHLIMIT) {
        return BAD_INPUT("the tokenizer's split pattern backtracks too much on this text");
    }
    if (result < PCRE2_ERROR_NOMATCH) {
        return FAILED("cannot split the text into words: %s", explain(result).text);
    }
    const size_t *found = pcre2_get_ovector_pointer(matcher->data);
    *match = result >= 0 ? (Match){found[0], found[1]} : (Match){text.size, text.size};
    return STATUS_OK;
}
