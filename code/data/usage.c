#include "data/usage.h"

#include "base/json.h"
#include "data/rules.h"

void usage_free(UsageRecord *record) {
    free(record->chat_template);
    free(record->json);
}

// A token is named by a string, or by an object that has one as its content.
static int32_t named_token(const Rules *rules, const json_t *name, int32_t fallback) {
    const char *content =
        json_string_value(json_is_object(name) ? json_object_get(name, "content") : name);
    const int32_t id = content != NULL ? rules_find_token(rules, text_of(content)) : NO_TOKEN;
    return id != NO_TOKEN ? id : fallback;
}

// It is a string, or a list of named ones.
static const char *default_template(const json_t *templates) {
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        const char *name = json_text_at(entry, "name");
        if (name != NULL && strcmp(name, "default") == 0) {
            return json_text_at(entry, "template");
        }
    }
    return json_string_value(templates);
}

static Status read_config(const Rules *rules, const json_t *config, Text chat_template,
                          UsageRecord *record) {
    TokenizerUsage *usage = &record->usage;
    usage->start = named_token(rules, json_object_get(config, "bos_token"), rules->prefix_token);
    usage->end = named_token(rules, json_object_get(config, "eos_token"), rules->end_of_text);
    usage->pad = named_token(rules, json_object_get(config, "pad_token"), NO_TOKEN);
    const json_t *adds = json_object_get(config, "add_bos_token");
    usage->adds_start =
        usage->start != NO_TOKEN &&
        (json_is_boolean(adds) ? json_is_true(adds) : rules->prefix_token != NO_TOKEN);
    const char *inside = default_template(json_object_get(config, "chat_template"));
    if (chat_template.size == 0 && inside != NULL) {
        chat_template = text_of(inside);
    }
    if (utf8_valid_size(chat_template) < chat_template.size) {
        return BAD_INPUT("the chat template is not UTF-8");
    }
    if (chat_template.size > 0) {
        TRY(ALLOCATE(&record->chat_template, (int64_t)chat_template.size + 1));
        usage->chat_template =
            memcpy(record->chat_template, chat_template.bytes, chat_template.size);
    }
    return STATUS_OK;
}

Status usage_parse(const Rules *rules, Text config, Text chat_template, UsageRecord *record) {
    json_t *object = NULL;
    config = text_without_byte_order_mark(config);
    if (config.size > 0) {
        TRY(json_parse_object(config.bytes, config.size, TOKENIZER_CONFIG, &object));
    }
    const Status status =
        read_config(rules, object, text_without_byte_order_mark(chat_template), record);
    json_decref(object);
    TRY(status);
    const bool says_more = config.size > 0 || chat_template.size > 0;
    return says_more ? usage_json(rules, &record->usage, &record->json) : STATUS_OK;
}

static Status put_token(json_t *config, const char *key, const Rules *rules, int32_t id) {
    const Text name = rules_token(rules, id);
    return id != NO_TOKEN ? json_put(config, key, json_of_bytes(name.bytes, name.size)) : STATUS_OK;
}

static Status write_config(json_t *config, const Rules *rules, const TokenizerUsage *usage,
                           char **json) {
    TRY(put_token(config, "bos_token", rules, usage->start));
    TRY(put_token(config, "eos_token", rules, usage->end));
    TRY(put_token(config, "pad_token", rules, usage->pad));
    TRY(json_put(config, "add_bos_token", json_boolean(usage->adds_start)));
    if (usage->chat_template != NULL) {
        TRY(json_put(config, "chat_template", json_string(usage->chat_template)));
    }
    return json_line(config, JSON_INDENT(2), json);
}

Status usage_json(const Rules *rules, const TokenizerUsage *usage, char **json) {
    json_t *config = json_object();
    const Status status = write_config(config, rules, usage, json);
    json_decref(config);
    return status;
}
