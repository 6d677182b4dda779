#include "store/gguf/header.h"

void gguf_put_bytes(GgufHeader *header, const void *bytes, size_t size) {
    if (header->status == STATUS_OK) {
        header->status = buffer_append(&header->buffer, (Text){bytes, size});
    }
}

void gguf_put_u32(GgufHeader *header, uint32_t value) {
    gguf_put_bytes(header, &value, sizeof value);
}

void gguf_put_u64(GgufHeader *header, uint64_t value) {
    gguf_put_bytes(header, &value, sizeof value);
}

void gguf_put_string(GgufHeader *header, Text text) {
    gguf_put_u64(header, text.size);
    gguf_put_bytes(header, text.bytes, text.size);
}

static void start_key(GgufHeader *header, const char *key, GgufType type) {
    header->keys++;
    gguf_put_string(header, text_of(key));
    gguf_put_u32(header, type);
}

void gguf_set_count(GgufHeader *header, const char *key, int64_t count) {
    start_key(header, key, GGUF_UINT32);
    gguf_put_u32(header, (uint32_t)count);
}

void gguf_set_int(GgufHeader *header, const char *key, int32_t value) {
    start_key(header, key, GGUF_INT32);
    gguf_put_u32(header, (uint32_t)value);
}

void gguf_set_number(GgufHeader *header, const char *key, double number) {
    start_key(header, key, GGUF_FLOAT32);
    gguf_put_u32(header, float_to_bits((float)number));
}

void gguf_set_flag(GgufHeader *header, const char *key, bool flag) {
    start_key(header, key, GGUF_BOOL);
    gguf_put_bytes(header, &(uint8_t){flag}, 1);
}

void gguf_set_text(GgufHeader *header, const char *key, const char *text) {
    start_key(header, key, GGUF_STRING);
    gguf_put_string(header, text_of(text));
}

void gguf_start_array(GgufHeader *header, const char *key, GgufType type, int64_t count) {
    start_key(header, key, GGUF_ARRAY);
    gguf_put_u32(header, type);
    gguf_put_u64(header, (uint64_t)count);
}
