#include "tokenizer/usage.h"

#include "base/json.h"
#include "tokenizer/rules.h"

#define GENERATION "generation_config"
#define DEFAULT_TEMPLATE "default"

void usage_free(UsageRecord *record) {
    json_decref(record->usage.named_templates);
    json_decref(record->usage.special_tokens);
    json_decref(record->config);
    free(record->json);
}

json_t *token_content(json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    return json_string_length(content) > 0 ? content : NULL;
}

bool is_token_key(const char *key) {
    const char *last_word = strrchr(key, '_');
    return last_word != NULL && strcmp(last_word, "_token") == 0;
}

static int32_t named_token(const Rules *rules, const json_t *names, const char *key,
                           int32_t fallback) {
    const char *name = json_text_at(names, key);
    const int32_t id = name != NULL ? rules_named_token(rules, text_of(name)) : NO_TOKEN;
    return id != NO_TOKEN ? id : fallback;
}

static Status name_token(const Rules *rules, json_t *names, const char *key, int32_t id) {
    if (id == NO_TOKEN) {
        json_object_del(names, key);
        return STATUS_OK;
    }
    return named_token(rules, names, key, NO_TOKEN) == id
               ? STATUS_OK
               : json_put(names, key, rules_token_name(rules, id));
}

static Status name_tokens(const Rules *rules, const TokenizerUsage *usage, json_t *names) {
    TRY(name_token(rules, names, "bos_token", usage->start));
    TRY(name_token(rules, names, "eos_token", usage->end));
    return name_token(rules, names, "pad_token", usage->pad);
}

static Status read_tokens(const Rules *rules, json_t *config, TokenizerUsage *usage) {
    json_t *names = usage->special_tokens = json_object();
    TRY(json_made(names));
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value) {
        if (is_token_key(key) && token_content(value) != NULL) {
            TRY(json_put(names, key, json_incref(token_content(value))));
        }
    }
    const int32_t first = rules->prefix.count > 0 ? rules->prefix.ids[0] : NO_TOKEN;
    usage->start = named_token(rules, names, "bos_token", first);
    usage->end = named_token(rules, names, "eos_token", rules->end_of_text);
    usage->pad = named_token(rules, names, "pad_token", NO_TOKEN);
    return name_tokens(rules, usage, names);
}

static void read_affixes(const Rules *rules, const json_t *config, TokenizerUsage *usage) {
    const json_t *adds = json_object_get(config, "add_bos_token");
    usage->prefix = json_is_false(adds) ? (Affix){0} : rules->prefix;
    if (json_is_true(adds) && usage->prefix.count == 0 && usage->start != NO_TOKEN) {
        usage->prefix = (Affix){{usage->start}, 1};
    }
    usage->adds_start = usage->prefix.count > 0;
    usage->suffix = rules->suffix;
}

static Status take_template(const char *name, json_t *template, TokenizerUsage *usage) {
    if (name == NULL || json_string_length(template) == 0) {
        return STATUS_OK;
    }
    if (strcmp(name, DEFAULT_TEMPLATE) == 0) {
        usage->chat_template = json_string_value(template);
        return STATUS_OK;
    }
    usage->named_templates = usage->named_templates ? usage->named_templates : json_object();
    return json_put(usage->named_templates, name, json_incref(template));
}

// They are a string, a list of named ones, or an object.
static Status read_templates(json_t *templates, TokenizerUsage *usage) {
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        TRY(take_template(json_text_at(entry, "name"), json_object_get(entry, "template"), usage));
    }
    const char *name;
    json_t *template;
    json_object_foreach(templates, name, template) {
        TRY(take_template(name, template, usage));
    }
    return take_template(DEFAULT_TEMPLATE, templates, usage);
}

static Status store_text(const Rules *rules, UsageRecord *record) {
    json_t *stored = json_object();
    Status status = usage_store(rules, &record->usage, stored);
    if (status == STATUS_OK) {
        status = json_line(stored, JSON_INDENT(2), &record->json);
    }
    json_decref(stored);
    return status;
}

Status usage_read(const Rules *rules, json_t *config, UsageRecord *record) {
    TokenizerUsage *usage = &record->usage;
    record->config = json_incref(config);
    TRY(read_tokens(rules, config, usage));
    read_affixes(rules, config, usage);
    TRY(read_templates(json_object_get(config, "chat_template"), usage));
    usage->extra_tokens = json_object_get(config, EXTRA_SPECIAL_TOKENS);
    usage->generation = json_object_get(config, GENERATION);
    return json_object_size(config) > 0 ? store_text(rules, record) : STATUS_OK;
}

static Status list_template(json_t *list, const char *name, const char *template) {
    return json_append(list, json_pack("{s:s, s:s}", "name", name, "template", template));
}

static Status write_templates(const TokenizerUsage *usage, json_t *config) {
    const char *usual = usage->chat_template;
    if (json_object_size(usage->named_templates) == 0) {
        return usual != NULL ? json_put(config, "chat_template", json_string(usual)) : STATUS_OK;
    }
    json_t *list = json_array();
    TRY(json_put(config, "chat_template", list));
    TRY(usual != NULL ? list_template(list, DEFAULT_TEMPLATE, usual) : STATUS_OK);
    const char *name;
    json_t *template;
    json_object_foreach(usage->named_templates, name, template) {
        TRY(list_template(list, name, json_string_value(template)));
    }
    return STATUS_OK;
}

Status usage_write(const Rules *rules, const TokenizerUsage *usage, json_t *config) {
    TRY(json_put_all(config, usage->special_tokens));
    TRY(name_tokens(rules, usage, config));
    if (json_array_size(usage->extra_tokens) > 0) {
        TRY(json_put(config, EXTRA_SPECIAL_TOKENS, json_incref(usage->extra_tokens)));
    }
    if (rules->splits_special_tokens) {
        TRY(json_put(config, SPLITS_SPECIAL_TOKENS, json_true()));
    }
    TRY(json_put(config, "add_bos_token", json_boolean(usage->adds_start)));
    return write_templates(usage, config);
}

Status usage_store(const Rules *rules, const TokenizerUsage *usage, json_t *config) {
    TRY(usage_write(rules, usage, config));
    return json_object_size(usage->generation) > 0
               ? json_put(config, GENERATION, json_incref(usage->generation))
               : STATUS_OK;
}

void usage_add_ends(const TokenizerUsage *usage, EndTokens *ends) {
    const json_t *ids = json_object_get(usage->generation, "eos_token_id");
    end_tokens_add(ends, json_is_integer(ids) ? json_integer_value(ids) : NO_TOKEN);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        end_tokens_add(ends, json_integer_value(json_array_get(ids, i)));
    }
    end_tokens_add(ends, usage->end);
}
