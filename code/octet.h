// liboctet: run and train octet's models from C or C++. Link with -loctet.
//
// A model serves one thread at a time. `settings` are overrides as on the command line, such as
// "precision.matmul=int8": a list that ends with NULL, or NULL for none. Messages about the work go
// to standard error. The library never exits, and leaves signals alone. Each call selects its own
// GPU, and gives a thread that had a current one that one back.
#ifndef OCTET_H
#define OCTET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    OCTET_OK = 0,
    OCTET_FAILED = 1,    // the work failed: no memory, a full disk, a lost device, divergence
    OCTET_BAD_INPUT = 2, // the caller can mend it: arguments, settings or files
} OctetStatus;

// Why the calling thread's latest call failed.
const char *octet_error(void);

const char *octet_version(void);

typedef struct OctetModel OctetModel;

// `path` is a run folder, RUN/best, a checkpoint, an export, a Hugging Face model folder, or
// hf:ORG/NAME[@REVISION], which is downloaded unless it is cached. The weights move to the device
// at their first use.
OctetStatus octet_open(const char *path, const char *const *settings, OctetModel **model);
void octet_close(OctetModel *model); // accepts NULL

size_t octet_vocab_size(const OctetModel *model);

// Adds no start or end token. `*ids` lasts until the model next tokenizes, or is closed.
OctetStatus octet_tokenize(OctetModel *model, const char *text, size_t size, const int32_t **ids,
                           size_t *count);

// The same for the beginning of a text, as training and octet_generate see it: after the start
// token, if the tokenizer adds one.
OctetStatus octet_tokenize_prompt(OctetModel *model, const char *text, size_t size,
                                  const int32_t **ids, size_t *count);

// The `*size` bytes that a token stands for, which may be part of a character. They are not
// terminated, and last as long as the model. An unknown id has none.
const char *octet_token_bytes(const OctetModel *model, int32_t id, size_t *size);

// Gives the logits of the token that follows `ids`: [octet_vocab_size]. If `ids` go on from those
// of the call before, only the new ones pass through the model. A gpt2 refuses more ids than its
// context.
OctetStatus octet_logits(OctetModel *model, const int32_t *ids, size_t count, float *logits);

// With all but most_tokens zero, it takes the likeliest token each time.
typedef struct {
    size_t most_tokens;
    double temperature;
    size_t top_k; // draw from this many of the likeliest; 0 for all
    double top_p; // draw from the likeliest that add up to this; 0 for all
    uint64_t seed;
} OctetSampling;

// Takes a piece of text, which is whole UTF-8 characters, control characters included. Returns
// false to stop.
typedef bool (*OctetOnText)(void *user, const char *text, size_t size);

// Continues the prompt, until most_tokens or the model's end of text.
OctetStatus octet_generate(OctetModel *model, const char *prompt, const OctetSampling *sampling,
                           OctetOnText on_text, void *user);

// Later versions may add fields at the end.
typedef struct {
    int64_t step, steps;   // finished, and planned; a run timed by run.seconds plans 0
    double loss, val_loss; // at this step; NaN where not measured
    double tokens_per_s;
    const char *folder; // of the run, which octet_open takes; it lasts until the callback returns
} OctetProgress;

// Is called after each step. Returns false to save and stop.
typedef bool (*OctetOnStep)(void *user, const OctetProgress *progress);

// Does what `octet train` does, with --resume if `resume`. `config` may be NULL if the settings say
// it all, and so may `on_step`.
OctetStatus octet_train(const char *config, const char *const *settings, bool resume,
                        OctetOnStep on_step, void *user);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
