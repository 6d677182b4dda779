// The tokenizer files of an export.
#include "store/export_parts.h"

#include "base/json.h"
#include "base/memory.h"
#include "data/alphabet.h"

// A byte as tokenizer.json spells it; NULL if memory runs out.
static json_t *spell_byte(int32_t id) {
    const char byte = (char)id;
    Buffer spelling = {0};
    json_t *string = alphabet_spell((Text){&byte, 1}, &spelling) == STATUS_OK
                         ? json_stringn(spelling.bytes, spelling.size)
                         : NULL;
    free(spelling.bytes);
    return string;
}

static Status add_bytes(json_t *vocab) {
    Status status = STATUS_OK;
    for (int32_t id = 0; id < 256 && status == STATUS_OK; id++) {
        json_t *spelling = spell_byte(id);
        status = json_put(vocab, json_string_value(spelling), json_integer(id));
        json_decref(spelling);
    }
    return status;
}

Status hf_tokenizer_document(const Tokenizer *tokenizer, json_t **document) {
    static const char BYTES[] =
        "{\"version\": \"1.0\", \"added_tokens\": [], \"normalizer\": null,"
        " \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false,"
        "                     \"trim_offsets\": false, \"use_regex\": false},"
        " \"post_processor\": null,"
        " \"decoder\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false,"
        "               \"trim_offsets\": false, \"use_regex\": false},"
        " \"model\": {\"type\": \"BPE\", \"vocab\": {}, \"merges\": []}}";
    const Text own = tokenizer_json(tokenizer);
    const Text text = own.size > 0 ? own : text_of(BYTES);
    *document = json_loadb(text.bytes, text.size, 0, NULL);
    TRY(*document != NULL ? STATUS_OK : FAILED("out of memory"));
    json_t *vocab = json_object_get(json_object_get(*document, "model"), "vocab");
    const Status status = own.size > 0 ? STATUS_OK : add_bytes(vocab);
    if (status != STATUS_OK) {
        json_decref(*document);
        *document = NULL;
    }
    return status;
}

// transformers finds a special token's name in a text unless told not to, and the name of a byte is
// an ordinary letter.
static Status name_byte_tokens(const TokenizerUsage *usage, json_t *object) {
    if (usage->start != NO_TOKEN) {
        TRY(json_put(object, "bos_token", spell_byte(usage->start)));
    }
    TRY(json_put(object, "eos_token",
                 spell_byte(usage->end != NO_TOKEN ? usage->end : UNUSED_BYTE)));
    TRY(json_put(object, "pad_token", spell_byte(UNUSED_BYTE)));
    return json_put(object, "split_special_tokens", json_true());
}

static Status add_usage(const Tokenizer *tokenizer, json_t *object) {
    TokenizerUsage usage = *tokenizer_usage(tokenizer);
    usage.pad = usage.pad != NO_TOKEN ? usage.pad : usage.end;
    char *text;
    TRY(usage_json(tokenizer_rules(tokenizer), &usage, &text));
    json_t *keys = json_loads(text, JSON_ALLOW_NUL, NULL);
    const bool added = json_object_update(object, keys) == 0;
    json_decref(keys);
    free(text);
    TRY(added ? STATUS_OK : FAILED("out of memory"));
    return tokenizer_json(tokenizer).size == 0 ? name_byte_tokens(&usage, object) : STATUS_OK;
}

Status hf_tokenizer_config(const ExportedModel *model, json_t *object) {
    // This class follows tokenizer.json to the letter.
    TRY(json_put(object, "tokenizer_class", json_string("PreTrainedTokenizerFast")));
    TRY(json_put(object, "model_input_names", json_pack("[ss]", "input_ids", "attention_mask")));
    TRY(json_put(object, "model_max_length", json_integer(model->config.context)));
    TRY(json_put(object, "clean_up_tokenization_spaces", json_false()));
    TRY(json_put(object, "padding_side", json_string("left"))); // as generation needs
    return add_usage(model->tokenizer, object);
}
