#include "data/tokenizer.h"

#include "base/file.h"
#include "base/size.h"
#include "data/rules.h"

#include <strings.h>

#define TOKENIZER_JSON "tokenizer.json"

struct Tokenizer {
    char *name;
    Buffer json; // empty for bytes
    Rules rules;
    UsageRecord record;
};

static Status fill(Tokenizer *tokenizer, TokenizerFiles files, const char *name) {
    Rules *rules = &tokenizer->rules;
    TRY(text_format(&tokenizer->name, "%s", name));
    if (files.json.size > 0) {
        TRY(buffer_append(&tokenizer->json, text_without_byte_order_mark(files.json)));
        TRY(rules_parse(buffer_text(&tokenizer->json), rules));
    } else {
        TRY(rules_of_bytes(rules));
    }
    return usage_parse(rules, files.config, files.chat_template, &tokenizer->record);
}

Status tokenizer_parse(TokenizerFiles files, const char *name, Tokenizer **tokenizer) {
    TRY(ALLOCATE(tokenizer, 1));
    const Status status = fill(*tokenizer, files, name);
    if (status != STATUS_OK) {
        error_prefix("%s", name);
        tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

static Status map_beside(const char *path, const char *name, MappedFile *file) {
    const char *own_name = basename(path);
    if (strcmp(own_name, TOKENIZER_JSON) != 0) {
        return STATUS_OK;
    }
    char *beside;
    TRY(text_format(&beside, "%.*s%s", (int)(own_name - path), path, name));
    const Status status = path_exists(beside)
                              ? file_map_within(beside, TOKENIZER_MOST_CONFIG_BYTES, file)
                              : STATUS_OK;
    free(beside);
    return status;
}

static Status map_and_parse(const char *path, MappedFile mapped[3], Tokenizer **tokenizer) {
    TRY(file_map_within(path, TOKENIZER_MOST_BYTES, &mapped[0]));
    if (mapped[0].size == 0) {
        return BAD_INPUT("the tokenizer %s is empty", path);
    }
    TRY(map_beside(path, TOKENIZER_CONFIG, &mapped[1]));
    TRY(map_beside(path, "chat_template.jinja", &mapped[2]));
    const TokenizerFiles files = {{mapped[0].bytes, mapped[0].size},
                                  {mapped[1].bytes, mapped[1].size},
                                  {mapped[2].bytes, mapped[2].size}};
    return tokenizer_parse(files, path, tokenizer);
}

static Status open_file(const char *path, Tokenizer **tokenizer) {
    MappedFile mapped[3] = {0};
    const Status status = map_and_parse(path, mapped, tokenizer);
    for (int64_t i = 0; i < COUNT_OF(mapped); i++) {
        file_unmap(&mapped[i]);
    }
    return status;
}

Status tokenizer_open(const char *name, Tokenizer **tokenizer) {
    *tokenizer = NULL;
    if (strcasecmp(name, "bytes") == 0) {
        return tokenizer_parse((TokenizerFiles){0}, "bytes", tokenizer);
    }
    if (!path_exists(name)) {
        return BAD_INPUT("there is no tokenizer %s; give bytes, a tokenizer.json or its folder",
                         name);
    }
    if (!path_is_folder(name)) {
        return open_file(name, tokenizer);
    }
    char *path;
    TRY(path_join(name, TOKENIZER_JSON, &path));
    const Status status = open_file(path, tokenizer);
    free(path);
    return status;
}

Status tokenizer_with_usage(const Tokenizer *tokenizer, const TokenizerUsage *usage,
                            Tokenizer **copy) {
    char *config;
    TRY(usage_json(&tokenizer->rules, usage, &config));
    const TokenizerFiles files = {.json = tokenizer_json(tokenizer), .config = text_of(config)};
    const Status status = tokenizer_parse(files, tokenizer->name, copy);
    free(config);
    return status;
}

void tokenizer_destroy(Tokenizer *tokenizer) {
    if (tokenizer != NULL) {
        usage_free(&tokenizer->record);
        rules_free(&tokenizer->rules);
        free(tokenizer->json.bytes);
        free(tokenizer->name);
        free(tokenizer);
    }
}

const char *tokenizer_name(const Tokenizer *tokenizer) {
    return tokenizer->name;
}

int64_t tokenizer_vocab(const Tokenizer *tokenizer) {
    return tokenizer->rules.vocab;
}

int32_t tokenizer_end_of_text(const Tokenizer *tokenizer) {
    const int32_t by_name = tokenizer->rules.end_of_text;
    return by_name != NO_TOKEN ? by_name : tokenizer->record.usage.end;
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    const Rules *rules = &tokenizer->rules;
    return rules->splitter != NULL
               ? bpe_fingerprint(&rules->bpe, splitter_fingerprint(rules->splitter))
               : 0;
}

Text tokenizer_json(const Tokenizer *tokenizer) {
    return buffer_text(&tokenizer->json);
}

Text tokenizer_token(const Tokenizer *tokenizer, int32_t id) {
    return rules_token(&tokenizer->rules, id);
}

const TokenizerUsage *tokenizer_usage(const Tokenizer *tokenizer) {
    return &tokenizer->record.usage;
}

Text tokenizer_config(const Tokenizer *tokenizer) {
    return text_of(tokenizer->record.json != NULL ? tokenizer->record.json : "");
}

SplitStyle tokenizer_split_style(const Tokenizer *tokenizer) {
    static const char *const patterns[SPLIT_OTHER][3] = {
        [SPLIT_GPT2] = {GPT2_PATTERN},
        [SPLIT_SMOLLM2] = {DIGIT_PATTERN, GPT2_PATTERN},
        [SPLIT_LLAMA3] = {LLAMA3_PATTERN},
    };
    const Splitter *splitter = tokenizer->rules.splitter;
    SplitStyle style = splitter != NULL ? SPLIT_GPT2 : SPLIT_NONE;
    while (splitter != NULL && style != SPLIT_OTHER &&
           !splitter_has_patterns(splitter, patterns[style])) {
        style++;
    }
    return style;
}

const Rules *tokenizer_rules(const Tokenizer *tokenizer) {
    return &tokenizer->rules;
}
