#include "tokenizer/splitter.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/size.h"
#include "tokenizer/pattern.h"

enum { TOKEN_PASSES = 2, MAX_STEPS = 8 };

// No match of these patterns runs on from a letter or digit into a character of another kind, none
// looks back, and they look ahead only after white space. So a text can be cut at such a place.
static const char *const CUTTABLE[] = {GPT2_PATTERN, LLAMA3_PATTERN, DIGIT_PATTERN, NUMBER_PATTERN};
static const char CUT_PATTERN[] = "(?<=[\\p{L}\\p{N}])[^\\p{L}\\p{N}]";

struct Splitter {
    AddedTokens added[TOKEN_PASSES];
    pcre2_code *steps[MAX_STEPS]; // NULL for the prefix space
    int step_count;
    uint64_t steps_fingerprint;
    pcre2_code *cut;
    bool splits_words; // a step that parts letters from punctuation, so that cuts are word ends
    bool has_unknown_step;
};

Status splitter_create(Splitter **splitter) {
    TRY(ALLOCATE(splitter, 1));
    const Status status = pattern_compile(CUT_PATTERN, &(*splitter)->cut);
    if (status != STATUS_OK) {
        splitter_destroy(*splitter);
        *splitter = NULL;
    }
    return status;
}

void splitter_destroy(Splitter *splitter) {
    if (splitter == NULL) {
        return;
    }
    for (int pass = 0; pass < TOKEN_PASSES; pass++) {
        added_free(&splitter->added[pass]);
    }
    for (int step = 0; step < splitter->step_count; step++) {
        pcre2_code_free(splitter->steps[step]);
    }
    pcre2_code_free(splitter->cut);
    free(splitter);
}

Status splitter_add_token(Splitter *splitter, Text content, AddedToken token, bool normalized) {
    return added_add(&splitter->added[normalized], content, token);
}

static Status add_step(Splitter *splitter, const char *pattern) {
    if (splitter->step_count == MAX_STEPS) {
        return BAD_INPUT("more than %d pre-tokenizers are not supported", MAX_STEPS);
    }
    bool known = false;
    for (int64_t i = 0; i < COUNT_OF(CUTTABLE); i++) {
        known |= strcmp(pattern, CUTTABLE[i]) == 0;
    }
    splitter->has_unknown_step |= !known;
    splitter->splits_words |= strstr(pattern, "\\p{L}") != NULL;
    splitter->steps_fingerprint = hash_bytes(pattern, strlen(pattern), splitter->steps_fingerprint);
    splitter->step_count++;
    return STATUS_OK;
}

Status splitter_add_pattern(Splitter *splitter, const char *pattern) {
    TRY(add_step(splitter, pattern));
    return pattern_compile(pattern, &splitter->steps[splitter->step_count - 1]);
}

Status splitter_add_prefix_space(Splitter *splitter) {
    return add_step(splitter, "");
}

uint64_t splitter_fingerprint(const Splitter *splitter) {
    uint64_t fingerprint = splitter->steps_fingerprint;
    for (int pass = 0; pass < TOKEN_PASSES; pass++) {
        fingerprint = table_fingerprint(&splitter->added[pass].table, fingerprint);
    }
    return fingerprint;
}

int32_t splitter_added_token(const Splitter *splitter, Text content) {
    const int32_t id = added_id(&splitter->added[0], content);
    return id != NO_TOKEN ? id : added_id(&splitter->added[1], content);
}

bool splitter_has_patterns(const Splitter *splitter, const char *const *patterns) {
    uint64_t fingerprint = 0;
    for (; *patterns != NULL; patterns++) {
        fingerprint = hash_bytes(*patterns, strlen(*patterns), fingerprint);
    }
    return fingerprint == splitter->steps_fingerprint;
}

typedef struct {
    const Splitter *splitter;
    const PieceSink *sink;
    Matcher matcher;
} Job;

static Status run_steps(const Job *job, int step, Text text, bool known_valid);

static Status split_by_pattern(const Job *job, int step, Text text) {
    Match match;
    for (size_t from = 0; from < text.size; from = match.end) {
        TRY(matcher_find(&job->matcher, job->splitter->steps[step], text, from, &match));
        TRY(run_steps(job, step + 1, text_slice(text, from, match.start), true));
        TRY(run_steps(job, step + 1, text_slice(text, match.start, match.end), true));
    }
    return STATUS_OK;
}

static Status split_valid_runs(const Job *job, int step, Text text) {
    while (text.size > 0) {
        const size_t valid = utf8_valid_size(text);
        size_t end = valid;
        uint32_t code_point;
        while (end < text.size && utf8_decode(text_slice(text, end, text.size), &code_point) == 0) {
            end++;
        }
        TRY(split_by_pattern(job, step, text_slice(text, 0, valid)));
        TRY(run_steps(job, job->splitter->step_count, text_slice(text, valid, end), false));
        text = text_slice(text, end, text.size);
    }
    return STATUS_OK;
}

static Status prefix_space(const Job *job, int step, Text text, bool known_valid) {
    Buffer spaced = {0};
    Status status = buffer_append(&spaced, text_of(text.bytes[0] == ' ' ? "" : " "));
    if (status == STATUS_OK) {
        status = buffer_append(&spaced, text);
    }
    if (status == STATUS_OK) {
        status = run_steps(job, step + 1, buffer_text(&spaced), known_valid);
    }
    free(spaced.bytes);
    return status;
}

static Status run_steps(const Job *job, int step, Text text, bool known_valid) {
    if (text.size == 0) {
        return STATUS_OK;
    }
    if (step == job->splitter->step_count) {
        return job->sink->word(job->sink->context, text);
    }
    if (job->splitter->steps[step] == NULL) {
        return prefix_space(job, step, text, known_valid);
    }
    return known_valid ? split_by_pattern(job, step, text) : split_valid_runs(job, step, text);
}

static Status split_at_tokens(const Job *job, int pass, Text text) {
    if (pass == TOKEN_PASSES) {
        return run_steps(job, 0, text, false);
    }
    size_t from = 0;
    AddedMatch match;
    for (; added_find(&job->splitter->added[pass], text, from, &match); from = match.end) {
        TRY(split_at_tokens(job, pass + 1, text_slice(text, from, match.start)));
        TRY(job->sink->token(job->sink->context, match.id));
    }
    return split_at_tokens(job, pass + 1, text_slice(text, from, text.size));
}

Status splitter_split(const Splitter *splitter, Text text, const PieceSink *sink) {
    Job job = {.splitter = splitter, .sink = sink};
    TRY(matcher_create(&job.matcher));
    const Status status = split_at_tokens(&job, 0, text);
    matcher_destroy(&job.matcher);
    return status;
}

// Looks through the valid run of text[start, end).
static Status find_cut_in_run(const Splitter *splitter, const Matcher *matcher, Text text,
                              size_t start, size_t end, size_t *cut) {
    const Text run = text_slice(text, start, end);
    Match match;
    for (size_t from = 0; from < run.size && *cut == 0; from = match.end) {
        TRY(matcher_find(matcher, splitter->cut, run, from, &match));
        const size_t place = start + match.start;
        if (place < end && !added_may_touch(&splitter->added[0], text, place) &&
            !added_may_touch(&splitter->added[1], text, place)) {
            *cut = place;
        }
    }
    return STATUS_OK;
}

Status splitter_find_cut(const Splitter *splitter, Text text, size_t from, size_t *cut) {
    *cut = 0;
    if (splitter->has_unknown_step || !splitter->splits_words) {
        return STATUS_OK;
    }
    Matcher matcher;
    TRY(matcher_create(&matcher));
    Status status = STATUS_OK;
    while (status == STATUS_OK && *cut == 0 && from < text.size) {
        const size_t end = from + utf8_valid_size(text_slice(text, from, text.size));
        status = find_cut_in_run(splitter, &matcher, text, from, end, cut);
        from = end + 1;
    }
    matcher_destroy(&matcher);
    return status;
}
