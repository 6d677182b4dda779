#include "infer/generate.h"

#include "base/interrupt.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/size.h"
#include "base/utf8.h"
#include "infer/host_batch.h"

typedef struct {
    const Generation *generation;
    Model *model;
    HostBatch host;
    float *logits;
    Candidate *candidates;
    char *held; // bytes that are not yet shown: the start of a character
    int64_t held_count, held_capacity;
} Generator;

static Status next_token(Generator *generator, const TokenList *tokens, int32_t *id) {
    const Generation *generation = generator->generation;
    Batch *batch = &generator->host.batch;
    batch->length = min_i64(tokens->count, generation->context);
    memcpy(batch->tokens, tokens->ids + tokens->count - batch->length,
           (size_t)batch->length * sizeof *batch->tokens);
    model_set_batch(generator->model, batch, 0);
    TRY(model_read_logits(generator->model, batch->length - 1, 1, generator->logits));

    // A model's vocabulary may be padded with ids that stand for no text.
    const uint64_t key = random_bits(generation->seed, RANDOM_SAMPLING);
    return sample_token(&generation->sampling, generator->logits,
                        tokenizer_vocab(generation->tokenizer),
                        random_uniform(key, (uint64_t)tokens->count), generator->candidates, id);
}

// Shows the first `size` held bytes.
static Status release_text(Generator *generator, size_t size) {
    if (size == 0) {
        return STATUS_OK;
    }
    char *text;
    size_t text_size;
    TRY(utf8_mend(generator->held, size, &text, &text_size));
    const Generation *generation = generator->generation;
    const Status status = generation->emit(generation->listener, (Text){text, text_size});
    free(text);
    generator->held_count -= (int64_t)size;
    memmove(generator->held, generator->held + size, (size_t)generator->held_count);
    return status;
}

static Status show_token(Generator *generator, int32_t id) {
    const Text token = tokenizer_token(generator->generation->tokenizer, id);
    if (token.size == 0) {
        return STATUS_OK;
    }
    const int64_t count = generator->held_count + (int64_t)token.size;
    TRY(RESERVE(&generator->held, &generator->held_capacity, count));
    memcpy(generator->held + generator->held_count, token.bytes, token.size);
    generator->held_count = count;
    return release_text(generator, utf8_complete_prefix(generator->held, (size_t)count));
}

static Status extend(Generator *generator, TokenList *tokens) {
    const Generation *generation = generator->generation;
    TRY(host_batch_create(1, generation->context, &generator->host));
    TRY(ALLOCATE(&generator->logits, generation->vocab));
    TRY(ALLOCATE(&generator->candidates, generation->vocab));
    for (int64_t made = 0; made < generation->most_tokens && interrupt_signal() == 0; made++) {
        int32_t id;
        TRY(next_token(generator, tokens, &id));
        if (id == generation->stop_token) {
            break;
        }
        TRY(RESERVE(&tokens->ids, &tokens->capacity, tokens->count + 1));
        tokens->ids[tokens->count++] = id;
        TRY(show_token(generator, id));
    }
    return release_text(generator, (size_t)generator->held_count);
}

Status generate(Model *model, const Generation *generation, TokenList *tokens) {
    Generator generator = {.generation = generation, .model = model};
    const Status status = extend(&generator, tokens);
    host_batch_destroy(&generator.host);
    free(generator.logits);
    free(generator.candidates);
    free(generator.held);
    return status;
}
