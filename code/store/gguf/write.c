// A model as a GGUF file of version 3.
#include "store/gguf/header.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "gpt/shape/family.h"
#include "num/scale.h"
#include "store/export_parts.h"

#include <inttypes.h>
#include <stdio.h>

enum { VERSION = 3, QUANTIZATION_VERSION = 2, ALIGNMENT = 32, MOST_PAIRS = 128 };

// A block of q8_0 is an fp16 scale and its int8 codes.
enum { BLOCK_VALUES = 32, SCALE_BYTES = 2, BLOCK_BYTES = SCALE_BYTES + BLOCK_VALUES };

static const char MAGIC[4] = {'G', 'G', 'U', 'F'};

// The numbers of a format: as a tensor's type, and as that of a file mostly made of it.
static const struct {
    uint32_t tensor, file;
} TYPES[] = {
    [FORMAT_FP32] = {0, 0},
    [FORMAT_FP16] = {1, 1},
    [FORMAT_BF16] = {30, 32},
    [FORMAT_INT8] = {8, 7},
};

static Status check_rope(const ModelShape *shape) {
    const RopeScaling *scaling = &shape->rope_scaling;
    const bool is_usual =
        scaling->low_freq_factor == YARN_BETA_SLOW && scaling->high_freq_factor == YARN_BETA_FAST &&
        fabs(scaling->attention_factor - yarn_attention_factor(scaling->factor, 1)) < 1e-6;
    if (scaling->kind == ROPE_YARN && !is_usual) {
        return BAD_INPUT("llama.cpp runs YaRN only with its usual betas and attention factor");
    }
    return scaling->kind != ROPE_LLAMA3 || shape->family->gguf.has_llama3_rope
               ? STATUS_OK
               : BAD_INPUT("llama.cpp does not run a %s with Llama 3's scaling of RoPE",
                           shape->family->name);
}

Status gguf_check(const ExportedModel *model) {
    const ModelShape *shape = &model->config.shape;
    if (shape->family->gguf.name == NULL) {
        return BAD_INPUT("llama.cpp runs only models trained with model.arch = llama or one of its "
                         "relatives; export "
                         "this %s one with --format hf",
                         shape->family->name);
    }
    TRY(check_rope(shape));
    TRY(shape->family->gguf.check != NULL ? shape->family->gguf.check(shape) : STATUS_OK);
    if (model->tokenizer == NULL) {
        return BAD_INPUT("a GGUF file holds its tokenizer, and this model has none; name it with "
                         "data.tokenizer=FILE, or data.tokenizer=bytes");
    }
    return gguf_check_tokenizer(model->tokenizer);
}

bool gguf_is_file(const char *path) {
    MappedFile file;
    const bool found = file_map(path, &file) == STATUS_OK && file.size >= sizeof MAGIC &&
                       memcmp(file.bytes, MAGIC, sizeof MAGIC) == 0;
    file_unmap(&file);
    return found;
}

static void encode_blocks(const float *row, int64_t cols, Format format, char *bytes) {
    for (const float *block = row; block < row + cols; block += BLOCK_VALUES) {
        const Scale scale = scale_for_peak(format, export_peak(block, BLOCK_VALUES));
        export_encode(&scale.to_value, 1, 1, FORMAT_FP16, bytes);
        export_encode(block, BLOCK_VALUES, scale.to_code, format, bytes + SCALE_BYTES);
        bytes += BLOCK_BYTES;
    }
}

// Our RoPE pairs value z of a head with z + width / 2. Where llama.cpp's pairs 2z with 2z + 1, the
// rows of each head of Q and K are interleaved, however many heads either has.
static RowLayout layout_of(const ModelShape *shape, const Parameter *parameter, Format format) {
    const GgufNames *names = &shape->family->gguf;
    const bool stays_wide = parameter->is_vector || parameter->role == ROLE_POSITIONS;
    RowLayout layout = export_plain_rows(stays_wide ? FORMAT_FP32 : format, parameter->cols);
    layout.factor = names->factor != NULL ? (float)names->factor(shape, parameter->role) : 1;
    if (layout.format == FORMAT_INT8) {
        layout.row_bytes = (size_t)(parameter->cols / BLOCK_VALUES * BLOCK_BYTES);
        layout.encode = encode_blocks;
    }
    layout.paired_rows =
        names->pairs_neighbours && (parameter->role == ROLE_QUERY || parameter->role == ROLE_KEY)
            ? shape->head_width
            : 0;
    return layout;
}

static size_t padding_after(size_t size) {
    return (ALIGNMENT - size % ALIGNMENT) % ALIGNMENT;
}

typedef struct {
    char text[96];
} Key;

// The keys of a shape start with the name of its family.
static Key key_of(const ModelShape *shape, const char *name) {
    Key key;
    snprintf(key.text, sizeof key.text, "%s.%s", shape->family->gguf.name, name);
    return key;
}

// llama.cpp reads the number of learnt positions from this, and knows no other end to a text.
static int64_t context_of(const HfConfig *config) {
    const ModelShape *shape = &config->shape;
    if (shape->window > 0 && shape->window < config->context && !shape->family->gguf.has_windows) {
        log_line("note: llama.cpp slides no window in a %s, so the file's context is the window's "
                 "%" PRId64 " tokens",
                 shape->family->name, shape->window);
        return shape->window;
    }
    return shape->positions > 0 ? shape->positions : config->context;
}

static void set_shape(GgufHeader *header, const HfConfig *config, Format format) {
    const ModelShape *shape = &config->shape;
    gguf_set_text(header, "general.architecture", shape->family->gguf.name);
    gguf_set_count(header, "general.file_type", TYPES[format].file);
    gguf_set_count(header, "general.quantization_version", QUANTIZATION_VERSION);
    gguf_set_count(header, key_of(shape, "vocab_size").text, shape->vocab);
    gguf_set_count(header, key_of(shape, "context_length").text, context_of(config));
    EACH_FIELD (field, shape->family) {
        if (field->gguf_key != NULL && field->kind == FIELD_NUMBER) {
            gguf_set_number(header, key_of(shape, field->gguf_key).text, field_get(field, shape));
        } else if (field->gguf_key != NULL) {
            gguf_set_count(header, key_of(shape, field->gguf_key).text,
                           (int64_t)field_get(field, shape));
        }
    }
    const RopeScaling *scaling = &shape->rope_scaling;
    if (scaling->kind == ROPE_LINEAR || scaling->kind == ROPE_YARN) {
        gguf_set_text(header, key_of(shape, "rope.scaling.type").text,
                      rope_kind_name(scaling->kind));
        gguf_set_number(header, key_of(shape, "rope.scaling.factor").text, scaling->factor);
    }
    if (scaling->kind == ROPE_YARN) {
        gguf_set_count(header, key_of(shape, "rope.scaling.original_context_length").text,
                       scaling->original_max_position_embeddings);
    }
}

// What llama.cpp divides each pair's frequency by. Returns their number: none but for Llama 3's.
static int64_t rope_divisors(const ModelShape *shape, float divisors[MOST_PAIRS]) {
    const int64_t pairs = shape->rope_scaling.kind == ROPE_LLAMA3 ? shape->head_width / 2 : 0;
    for (int64_t pair = 0; pair < pairs; pair++) {
        const double plain = pow(shape->rope_theta, -(double)pair / (double)pairs);
        divisors[pair] =
            (float)(plain / rope_frequency(shape->rope_theta, &shape->rope_scaling, pair, pairs));
    }
    return pairs;
}

// GGUF lists a tensor's sizes from the innermost outward.
static void describe(GgufHeader *header, const char *name, const Parameter *parameter,
                     Format format, size_t offset) {
    const char *suffix = parameter->role == ROLE_BIAS ? "bias" : "weight";
    char text[sizeof parameter->name];
    if (parameter->layer == NO_LAYER) {
        snprintf(text, sizeof text, "%s.%s", name, suffix);
    } else {
        snprintf(text, sizeof text, "blk.%" PRId64 ".%s.%s", parameter->layer, name, suffix);
    }
    gguf_put_string(header, text_of(text));
    gguf_put_u32(header, parameter->is_vector ? 1 : 2);
    gguf_put_u64(header, (uint64_t)parameter->cols);
    if (!parameter->is_vector) {
        gguf_put_u64(header, (uint64_t)parameter->rows);
    }
    gguf_put_u32(header, TYPES[format].tensor);
    gguf_put_u64(header, offset);
}

static void describe_tensors(GgufHeader *header, const ExportedModel *model, Format format,
                             int64_t divisors) {
    const ParameterList *list = model->parameters;
    if (divisors > 0) {
        const Parameter vector = {.cols = divisors, .is_vector = true, .layer = NO_LAYER};
        describe(header, "rope_freqs", &vector, FORMAT_FP32, 0);
    }
    size_t offset = (size_t)divisors * sizeof(float);
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        const RowLayout layout = layout_of(&model->config.shape, item, format);
        describe(header, item->spec.gguf_name, item, layout.format, offset);
        offset += (size_t)item->rows * layout.row_bytes;
        offset += padding_after(offset);
    }
}

static Status pad(AtomicFile *file, size_t written) {
    static const char ZEROS[ALIGNMENT];
    return atomic_file_write(file, ZEROS, padding_after(written));
}

static Status write_header(const GgufHeader *header, int64_t tensors, AtomicFile *file) {
    struct {
        char magic[sizeof MAGIC];
        uint32_t version;
        uint64_t tensors, keys;
    } start = {.version = VERSION, .tensors = (uint64_t)tensors, .keys = header->keys};
    _Static_assert(sizeof start == 24, "it is written as it lies in memory");
    memcpy(start.magic, MAGIC, sizeof MAGIC);
    TRY(header->status);
    TRY(atomic_file_write(file, &start, sizeof start));
    TRY(atomic_file_write(file, header->buffer.bytes, header->buffer.size));
    return pad(file, sizeof start + header->buffer.size);
}

static Status write_model(const ExportedModel *model, Format format, GgufHeader *header,
                          AtomicFile *file) {
    const ParameterList *list = model->parameters;
    float divisors[MOST_PAIRS];
    const int64_t pairs = rope_divisors(&model->config.shape, divisors);
    set_shape(header, &model->config, format);
    TRY(gguf_set_tokenizer(header, model));
    describe_tensors(header, model, format, pairs);
    TRY(write_header(header, list->count + (pairs > 0), file));
    TRY(atomic_file_write(file, divisors, (size_t)pairs * sizeof *divisors));
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        const RowLayout layout = layout_of(&model->config.shape, item, format);
        TRY(export_rows(model, item, &layout, file));
        TRY(pad(file, (size_t)item->rows * layout.row_bytes));
    }
    return STATUS_OK;
}

Status gguf_write(const ExportedModel *model, Format format, const char *path) {
    AtomicFile file;
    TRY(atomic_file_open(path, &file));
    GgufHeader header = {0};
    const Status status = write_model(model, format, &header, &file);
    free(header.buffer.bytes);
    return atomic_file_close(&file, status);
}
