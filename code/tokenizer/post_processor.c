#include "tokenizer/post_processor.h"

#include "base/json.h"

static Status insert(const Rules *rules, Affix *affix, int place, const json_t *id) {
    const json_int_t number = json_is_integer(id) ? json_integer_value(id) : NO_TOKEN;
    if (number < 0 || number >= rules->vocab) {
        return BAD_INPUT("the post-processor adds a token that is not in the vocabulary");
    }
    if (affix->count == MOST_AFFIX_TOKENS) {
        return BAD_INPUT("the post-processor is over the limit of %d tokens on a side of a text",
                         MOST_AFFIX_TOKENS);
    }
    for (int i = affix->count++; i > place; i--) {
        affix->ids[i] = affix->ids[i - 1];
    }
    affix->ids[place] = (int32_t)number;
    return STATUS_OK;
}

static Status read_template(const json_t *processor, Rules *rules) {
    const json_t *pieces = json_object_get(processor, "single");
    const json_t *specials = json_object_get(processor, "special_tokens");
    int before = 0;
    int texts = 0;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *piece = json_array_get(pieces, i);
        const char *name = json_text_at(json_object_get(piece, "SpecialToken"), "id");
        const json_t *ids = name ? json_object_get(json_object_get(specials, name), "ids") : NULL;
        if (name != NULL && ids == NULL) {
            return BAD_INPUT("the post-processor gives no ids for its token \"%s\"", name);
        }
        texts += name == NULL;
        for (size_t k = 0; k < json_array_size(ids); k++) {
            const json_t *id = json_array_get(ids, k);
            TRY(texts == 0 ? insert(rules, &rules->prefix, before++, id)
                           : insert(rules, &rules->suffix, rules->suffix.count, id));
        }
    }
    return texts == 1 ? STATUS_OK : BAD_INPUT("the post-processor must hold the text once");
}

Status post_processor_read(const json_t *processor, Rules *rules) {
    const char *type = json_text_at(processor, "type");
    if (type == NULL || strcmp(type, "ByteLevel") == 0) {
        return STATUS_OK;
    }
    if (strcmp(type, "TemplateProcessing") == 0) {
        return read_template(processor, rules);
    }
    if (strcmp(type, "RobertaProcessing") == 0 || strcmp(type, "BertProcessing") == 0) {
        const json_t *first = json_array_get(json_object_get(processor, "cls"), 1);
        const json_t *last = json_array_get(json_object_get(processor, "sep"), 1);
        TRY(insert(rules, &rules->prefix, 0, first));
        return insert(rules, &rules->suffix, rules->suffix.count, last);
    }
    if (strcmp(type, "Sequence") != 0) {
        return BAD_INPUT("the post-processor \"%s\" is not supported", type);
    }
    const json_t *parts = json_object_get(processor, "processors");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        TRY(post_processor_read(json_array_get(parts, i), rules));
    }
    return STATUS_OK;
}

static Status write_piece(json_t *pieces, const char *kind, const char *name) {
    return json_append(pieces, json_pack("{s:{s:s, s:i}}", kind, "id", name, "type_id", 0));
}

static Status write_affix(const Rules *rules, const Affix *affix, json_t *specials,
                          json_t *pieces) {
    for (int i = 0; i < affix->count; i++) {
        json_t *name = rules_token_name(rules, affix->ids[i]);
        Status status = json_put(
            specials, json_string_value(name),
            json_pack("{s:O, s:[i], s:[O]}", "id", name, "ids", affix->ids[i], "tokens", name));
        if (status == STATUS_OK) {
            status = write_piece(pieces, "SpecialToken", json_string_value(name));
        }
        json_decref(name);
        TRY(status);
    }
    return STATUS_OK;
}

Status post_processor_write(const Rules *rules, const Affix *prefix, const Affix *suffix,
                            json_t *document) {
    static const char *const PLACES[][2] = {{"single", "A"}, {"pair", "A"}, {"pair", "B"}};
    json_t *processor = json_pack("{s:s, s:[], s:[], s:{}}", "type", "TemplateProcessing", "single",
                                  "pair", "special_tokens");
    TRY(json_put(document, "post_processor", processor));
    json_t *specials = json_object_get(processor, "special_tokens");
    for (size_t i = 0; i < sizeof PLACES / sizeof *PLACES; i++) {
        json_t *pieces = json_object_get(processor, PLACES[i][0]);
        TRY(write_affix(rules, prefix, specials, pieces));
        TRY(write_piece(pieces, "Sequence", PLACES[i][1]));
        TRY(write_affix(rules, suffix, specials, pieces));
    }
    return STATUS_OK;
}
