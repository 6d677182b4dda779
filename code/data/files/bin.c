#include "data/files/bin.h"

#include "base/disk.h"
#include "base/size.h"

enum { LLMC_HEADER_BYTES = 1024 };

static const LlmcFormat LLMC_FORMATS[] = {
    {20240520, 1, 2, 50257, 50256},   // GPT-2
    {20240801, 7, 4, 128256, 128000}, // Llama 3
};

typedef union {
    struct {
        int32_t magic, version, tokens;
    } llmc;
    uint16_t halves[LLMC_HEADER_BYTES / 2];
    char bytes[LLMC_HEADER_BYTES];
} Head;

static const LlmcFormat *find_format(Text start) {
    for (int64_t i = 0; i < COUNT_OF(LLMC_FORMATS); i++) {
        if (text_starts_with(start,
                             (Text){(const char *)&LLMC_FORMATS[i].magic, sizeof(int32_t)})) {
            return &LLMC_FORMATS[i];
        }
    }
    return NULL;
}

bool starts_like_llmc(Text start) {
    return find_format(start) != NULL;
}

static Status read_head(const Input *input, Head *head, const LlmcFormat **format) {
    const size_t size = (size_t)min_i64(input->size, sizeof *head);
    *head = (Head){.bytes = {0}};
    TRY(disk_read_path(input->path, 0, size, head));
    *format = find_format((Text){head->bytes, size});
    if (*format != NULL && size == sizeof *head && head->llmc.version != (*format)->version) {
        return BAD_INPUT("%s is an llm.c file of version %d, and only version %d can be read",
                         input->path, head->llmc.version, (*format)->version);
    }
    return STATUS_OK;
}

Status bin_format(const Input *input, const LlmcFormat **format) {
    Head head;
    return read_head(input, &head, format);
}

// Small 32-bit ids, read as 16-bit ones, would train without complaint on a stream of half zeros.
static bool every_second_half_is_zero(const Head *head) {
    int low = 0;
    int high = 0;
    for (int64_t i = 0; i < COUNT_OF(head->halves); i += 2) {
        low += head->halves[i] != 0;
        high += head->halves[i + 1] != 0;
    }
    return high == 0 && low >= 8;
}

static Status headerless_layout(const Input *input, const Head *head, int64_t token_bits,
                                int64_t vocab, BinLayout *layout) {
    if (text_starts_with((Text){head->bytes, sizeof *head}, text_of("\x93NUMPY"))) {
        return BAD_INPUT("%s is a NumPy .npy file; write the array with tofile()", input->path);
    }
    if (token_bits == 0) {
        token_bits = vocab <= 1 << 16 ? 16 : 32;
        if (token_bits == 16 && every_second_half_is_zero(head)) {
            return BAD_INPUT("%s seems to hold 32-bit tokens; set data.token_width to 32 or 16",
                             input->path);
        }
    }
    const int token_bytes = (int)(token_bits / 8);
    if (input->size % token_bytes != 0) {
        return BAD_INPUT("%s has %lld bytes, which is not a whole number of %d-bit tokens; it is "
                         "truncated, or data.token_width is wrong",
                         input->path, (long long)input->size, (int)token_bits);
    }
    *layout = (BinLayout){.tokens = input->size / token_bytes, .token_bytes = token_bytes};
    return STATUS_OK;
}

Status bin_layout(const Input *input, int64_t token_bits, int64_t vocab, BinLayout *layout) {
    Head head;
    const LlmcFormat *format;
    TRY(read_head(input, &head, &format));
    if (format == NULL) {
        return headerless_layout(input, &head, token_bits, vocab, layout);
    }
    *layout = (BinLayout){LLMC_HEADER_BYTES, (uint32_t)head.llmc.tokens, format->token_bytes};
    const int64_t size = layout->offset + layout->tokens * layout->token_bytes;
    if (input->size != size) {
        return BAD_INPUT(
            "%s is %s: it ends at byte %lld, and its header promises %lld tokens, which "
            "end at byte %lld",
            input->path, input->size < size ? "truncated" : "corrupt", (long long)input->size,
            (long long)layout->tokens, (long long)size);
    }
    return STATUS_OK;
}
