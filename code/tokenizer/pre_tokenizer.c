#include "tokenizer/pre_tokenizer.h"

#include "tokenizer/parts.h"

static Status read_split(const json_t *step, Splitter *splitter) {
    const json_t *pattern = json_object_get(step, "pattern");
    const json_t *regex = json_object_get(pattern, "Regex");
    if (says(pattern, "String", " ") && says(step, "behavior", "MergedWithPrevious") &&
        !flag_in(step, "invert", false)) {
        return splitter_add_pattern(splitter, AFTER_SPACE_PATTERN);
    }
    if (!says(step, "behavior", "Isolated")) {
        return unsupported("the Split behavior", string_in(step, "behavior"));
    }
    if (flag_in(step, "invert", false) || !json_is_string(regex)) {
        return unsupported("the Split option", json_is_string(regex) ? "invert" : "String");
    }
    return splitter_add_pattern(splitter, json_string_value(regex));
}

static Status read_prefix_scheme(const json_t *step, SpacePrefix *prefix) {
    if (!says(step, "replacement", SPACE_MARK)) {
        return unsupported("the Metaspace replacement", string_in(step, "replacement"));
    }
    if (!flag_in(step, "add_prefix_space", true) || says(step, "prepend_scheme", "never")) {
        *prefix = PREFIX_NEVER;
    } else if (says(step, "prepend_scheme", "first")) {
        *prefix = PREFIX_FIRST;
    } else if (says(step, "prepend_scheme", "always") || says(step, "prepend_scheme", "")) {
        *prefix = PREFIX_ALWAYS;
    } else {
        return unsupported("the prepend_scheme", string_in(step, "prepend_scheme"));
    }
    return STATUS_OK;
}

// Hugging Face knows the first piece by its offset in the original text, which a normalizer moves
// if it removes or replaces what starts the text.
static bool moves_start(const Normalizer *normalizer) {
    bool moves = normalizer_edits_strings(normalizer);
    for (int i = 0; i < normalizer->count; i++) {
        moves |= normalizer->steps[i].kind == NORMALIZE_STRIP_ACCENTS;
    }
    return moves;
}

static Status read_metaspace(const json_t *step, Splitter *splitter) {
    SpacePrefix prefix = PREFIX_NEVER;
    TRY(read_prefix_scheme(step, &prefix));
    if (splitter_metaspace(splitter).is_used ||
        !splitter_has_patterns(splitter, (const char *[]){NULL})) {
        return unsupported("after another, the pre-tokenizer", "Metaspace");
    }
    if (prefix == PREFIX_FIRST && moves_start(splitter_normalizer(splitter))) {
        return unsupported("after Strip, StripAccents or Replace, the prepend_scheme", "first");
    }
    splitter_use_metaspace(splitter, prefix);
    return flag_in(step, "split", true) ? splitter_add_pattern(splitter, BEFORE_MARK_PATTERN)
                                        : STATUS_OK;
}

Status pre_tokenizer_read(const json_t *step, Splitter *splitter, bool *byte_level) {
    if (has_type(step, "Sequence")) {
        const json_t *steps = json_object_get(step, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++) {
            TRY(pre_tokenizer_read(json_array_get(steps, i), splitter, byte_level));
        }
        return STATUS_OK;
    }
    if (*byte_level) {
        return unsupported("after ByteLevel, the pre-tokenizer", string_in(step, "type"));
    }
    if (has_type(step, "Split")) {
        return read_split(step, splitter);
    }
    if (has_type(step, "Metaspace")) {
        return read_metaspace(step, splitter);
    }
    if (has_type(step, "Digits")) {
        const bool individual = flag_in(step, "individual_digits", false);
        return splitter_add_pattern(splitter, individual ? DIGIT_PATTERN : NUMBER_PATTERN);
    }
    if (!has_type(step, "ByteLevel")) {
        return json_is_object(step) ? unsupported("the pre-tokenizer", string_in(step, "type"))
                                    : STATUS_OK;
    }
    if (splitter_metaspace(splitter).is_used) {
        return unsupported("after Metaspace, the pre-tokenizer", "ByteLevel");
    }
    *byte_level = true;
    if (flag_in(step, "add_prefix_space", true)) {
        TRY(splitter_add_prefix_space(splitter));
    }
    return flag_in(step, "use_regex", true) ? splitter_add_pattern(splitter, GPT2_PATTERN)
                                            : STATUS_OK;
}

Status decoder_read(const json_t *step, bool *strips_space) {
    if (has_type(step, "Sequence")) {
        const json_t *steps = json_object_get(step, "decoders");
        for (size_t i = 0; i < json_array_size(steps); i++) {
            TRY(decoder_read(json_array_get(steps, i), strips_space));
        }
        return STATUS_OK;
    }
    if (has_type(step, "Metaspace")) {
        SpacePrefix prefix = PREFIX_NEVER;
        TRY(read_prefix_scheme(step, &prefix));
        *strips_space |= prefix != PREFIX_NEVER;
        return STATUS_OK;
    }
    const json_int_t start = json_integer_value(json_object_get(step, "start"));
    if (has_type(step, "Strip") && says(step, "content", " ") && start <= 1 &&
        json_integer_value(json_object_get(step, "stop")) == 0) {
        *strips_space |= start == 1;
        return STATUS_OK;
    }
    const bool restores_spaces = has_type(step, "Replace") && says(step, "content", " ") &&
                                 says(json_object_get(step, "pattern"), "String", SPACE_MARK);
    return !json_is_object(step) || restores_spaces || has_type(step, "ByteFallback") ||
                   has_type(step, "Fuse")
               ? STATUS_OK
               : unsupported("without the pre-tokenizer \"ByteLevel\", this use of the decoder",
                             string_in(step, "type"));
}
