#include "tokenizer/splitter.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/size.h"

enum { RAW_TOKENS, NORMALIZED_TOKENS, TOKEN_PASSES };
enum { MAX_STEPS = 8, SEAM_BYTES = 16 };

// No match of these patterns runs on from a letter or digit into a character of another kind, none
// looks back, and they look ahead only after white space. So a text can be cut at such a place.
// The last two may run on, but only within one word, which a cut then parts and does not change.
static const char *const CUTTABLE[] = {GPT2_PATTERN,       LLAMA3_PATTERN, QWEN2_PATTERN,
                                       DIGIT_PATTERN,      NUMBER_PATTERN, (BEFORE_MARK_PATTERN),
                                       AFTER_SPACE_PATTERN};
static const char CUT_PATTERN[] = "(?<=[\\p{L}\\p{N}])[^\\p{L}\\p{N}]";

struct Splitter {
    AddedTokens added[TOKEN_PASSES];
    Table normalized_names; // -> id, of the normalized tokens as they were given
    Normalizer normalizer;
    Metaspace metaspace;
    const Characters *characters; // or NULL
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
    table_free(&splitter->normalized_names);
    normalizer_free(&splitter->normalizer);
    pcre2_code_free(splitter->cut);
    free(splitter);
}

Status splitter_read_normalizer(Splitter *splitter, json_t *description) {
    return normalizer_read(description, &splitter->normalizer);
}

const Normalizer *splitter_normalizer(const Splitter *splitter) {
    return &splitter->normalizer;
}

void splitter_use_metaspace(Splitter *splitter, SpacePrefix prefix) {
    splitter->metaspace = (Metaspace){true, prefix};
}

Metaspace splitter_metaspace(const Splitter *splitter) {
    return splitter->metaspace;
}

void splitter_use_characters(Splitter *splitter, const Characters *characters) {
    splitter->characters = characters;
}

static Status add_normalized(Splitter *splitter, Text name, AddedToken token,
                             NormalizerScratch *scratch) {
    AddedTokens *added = &splitter->added[NORMALIZED_TOKENS];
    Text content = name;
    TRY(normalizer_apply(&splitter->normalizer, scratch, false, &content));
    if (content.size == 0 || (added_id(added, content) != NO_TOKEN &&
                              table_find(&splitter->normalized_names, name) == NULL)) {
        return BAD_INPUT(
            "the normalizer makes the added token \"%.*s\" empty, or the same as another",
            (int)name.size, name.bytes);
    }
    TRY(table_set(&splitter->normalized_names, name, token.id));
    return added_add(added, content, token);
}

Status splitter_add_token(Splitter *splitter, Text content, AddedToken token, bool normalized) {
    NormalizerScratch scratch = {0};
    const Status status = normalized ? add_normalized(splitter, content, token, &scratch)
                                     : added_add(&splitter->added[RAW_TOKENS], content, token);
    normalizer_scratch_free(&scratch);
    return status;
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
    uint64_t fingerprint =
        normalizer_fingerprint(&splitter->normalizer, splitter->steps_fingerprint);
    if (splitter->metaspace.is_used) {
        fingerprint = hash_number(splitter->metaspace.prefix, fingerprint);
    }
    for (int pass = 0; pass < TOKEN_PASSES; pass++) {
        fingerprint = table_fingerprint(&splitter->added[pass].table, fingerprint);
    }
    return fingerprint;
}

int32_t splitter_added_token(const Splitter *splitter, Text content) {
    const int32_t id = added_id(&splitter->added[RAW_TOKENS], content);
    const TableEntry *entry = table_find(&splitter->normalized_names, content);
    return id == NO_TOKEN && entry != NULL ? (int32_t)entry->value : id;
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
    bool continues;
    NormalizerScratch normalized;
    Buffer marked;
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

// `is_first` says that a piece lies at the start of the text that was given.
static Status split_piece(Job *job, Text text, bool is_first) {
    const Metaspace metaspace = job->splitter->metaspace;
    if (!metaspace.is_used || text.size == 0) {
        return run_steps(job, 0, text, false);
    }
    const bool is_due = is_first ? metaspace.prefix != PREFIX_NEVER && !job->continues
                                 : metaspace.prefix == PREFIX_ALWAYS;
    job->marked.size = 0;
    if (is_due && text.bytes[0] != ' ' && !text_starts_with(text, text_of(SPACE_MARK))) {
        TRY(buffer_append(&job->marked, text_of(SPACE_MARK)));
    }
    TRY(mark_spaces(text, &job->marked));
    return run_steps(job, 0, buffer_text(&job->marked), false);
}

static Status split_at_tokens(Job *job, int pass, Text text, bool is_first) {
    if (pass == TOKEN_PASSES) {
        return split_piece(job, text, is_first);
    }
    if (pass == NORMALIZED_TOKENS) {
        TRY(normalizer_apply(&job->splitter->normalizer, &job->normalized,
                             is_first && job->continues, &text));
    }
    size_t from = 0;
    AddedMatch match = {0};
    for (; added_find(&job->splitter->added[pass], text, match.content_end, &match);
         from = match.end) {
        const Text before = text_slice(text, from, size_max(from, match.start));
        TRY(split_at_tokens(job, pass + 1, before, is_first && from == 0));
        TRY(job->sink->token(job->sink->context, match.id));
    }
    return split_at_tokens(job, pass + 1, text_slice(text, from, text.size), is_first && from == 0);
}

Status splitter_split(const Splitter *splitter, Text text, bool continues, const PieceSink *sink) {
    Job job = {.splitter = splitter, .sink = sink, .continues = continues};
    TRY(matcher_create(&job.matcher));
    const Status status = split_at_tokens(&job, RAW_TOKENS, text, true);
    matcher_destroy(&job.matcher);
    normalizer_scratch_free(&job.normalized);
    free(job.marked.bytes);
    return status;
}

// The characters on both sides of a place, as the steps will see them.
typedef struct {
    char bytes[8];
    size_t size;
    uint32_t characters[2];
} Seam;

// Adds the last character of the left side, or the first of the right, if it has any.
static Status add_side(const Splitter *splitter, Text text, bool is_right, Seam *seam) {
    NormalizerScratch scratch = {0};
    const Status status = normalizer_apply(&splitter->normalizer, &scratch, true, &text);
    if (status == STATUS_OK && text.size > 0) {
        text =
            text_slice(text, is_right ? 0 : utf8_character_start(text, text.size - 1), text.size);
        text = splitter->metaspace.is_used && text.bytes[0] == ' ' ? text_of(SPACE_MARK) : text;
        const size_t size = utf8_decode(text, &seam->characters[is_right]);
        memcpy(seam->bytes + seam->size, text.bytes, size);
        seam->size += size;
    }
    normalizer_scratch_free(&scratch);
    return status;
}

// Marks are reordered, and composed with what is before them.
static bool has_mark(Text valid) {
    bool found = false;
    for (size_t place = 0; place < valid.size;) {
        uint32_t character;
        place += utf8_decode(text_slice(valid, place, valid.size), &character);
        found |= unicode_is_mark(character);
    }
    return found;
}

// Whether a match of CUT_PATTERN in valid text is still one after the normalizer, and is either the
// end of a word or a place that no merge crosses.
static Status check_cut(const Splitter *splitter, const Matcher *matcher, Text run, size_t place,
                        bool *holds) {
    *holds = splitter->normalizer.count == 0 && splitter->splits_words;
    if (*holds || place < SEAM_BYTES || place + SEAM_BYTES >= run.size) {
        return STATUS_OK;
    }
    const Text left = text_slice(run, utf8_character_start(run, place - SEAM_BYTES), place);
    const Text right = text_slice(run, place, utf8_character_start(run, place + SEAM_BYTES));
    if (has_mark(right)) {
        return STATUS_OK;
    }
    Seam seam = {0};
    TRY(add_side(splitter, left, false, &seam));
    TRY(add_side(splitter, right, true, &seam));
    Match match;
    TRY(matcher_find(matcher, splitter->cut, (Text){seam.bytes, seam.size}, 0, &match));
    *holds = match.start < match.end &&
             (splitter->splits_words ||
              !characters_may_join(splitter->characters, seam.characters[0], seam.characters[1]));
    return STATUS_OK;
}

// Looks through the valid run of text[start, end).
static Status find_cut_in_run(const Splitter *splitter, const Matcher *matcher, Text text,
                              size_t start, size_t end, size_t *cut) {
    const Text run = text_slice(text, start, end);
    Match match;
    for (size_t from = 0; from < run.size && *cut == 0; from = match.end) {
        TRY(matcher_find(matcher, splitter->cut, run, from, &match));
        const size_t place = start + match.start;
        bool holds = false;
        TRY(place < end ? check_cut(splitter, matcher, run, match.start, &holds) : STATUS_OK);
        if (holds && !added_may_touch(&splitter->added[RAW_TOKENS], text, place) &&
            !added_may_touch(&splitter->added[NORMALIZED_TOKENS], text, place)) {
            *cut = place;
        }
    }
    return STATUS_OK;
}

// Normalized tokens could not be seen in the text as it is read.
static bool has_cuts(const Splitter *splitter) {
    const Normalizer *normalizer = &splitter->normalizer;
    return !splitter->has_unknown_step &&
           (splitter->splits_words || splitter->characters != NULL) &&
           !normalizer_edits_strings(normalizer) &&
           (normalizer->count == 0 || splitter->normalized_names.count == 0);
}

Status splitter_find_cut(const Splitter *splitter, Text text, size_t from, size_t *cut) {
    *cut = 0;
    if (!has_cuts(splitter)) {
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
