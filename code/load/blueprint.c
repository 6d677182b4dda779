#include "load/blueprint.h"

#include "base/memory.h"
#include "hub/hub.h"
#include "load/end_token.h"

enum { BYTE_VOCAB = 256 };

static Status open_origin(const Settings *settings, const char *resume, bool verified,
                          Blueprint *blueprint) {
    blueprint->has_origin = true;
    blueprint->is_resumed = resume != NULL;
    if (resume != NULL && verified) {
        TRY(saved_model_open(resume, NULL, &blueprint->origin));
    } else if (resume != NULL) {
        TRY(saved_model_open_to_resume(resume, &blueprint->origin));
    } else {
        const Status status = saved_model_open(settings->model.init, NULL, &blueprint->origin);
        if (status != STATUS_OK) {
            error_prefix("model.init");
            return status;
        }
        // A new run makes its own choice of formats and outliers.
        blueprint->origin.unchecked.matmul = PRECISION_AUTO;
        free(blueprint->origin.outliers);
        blueprint->origin.outliers = NULL;
    }
    blueprint->shape = blueprint->origin.shape;
    return saved_model_reconcile(&blueprint->origin, settings, blueprint->is_resumed);
}

Status blueprint_open(const Settings *settings, const char *resume, Blueprint *blueprint) {
    *blueprint = (Blueprint){0};
    if (resume != NULL || settings->model.init != NULL) {
        return open_origin(settings, resume, false, blueprint);
    }
    int64_t vocab = BYTE_VOCAB;
    if (settings->data.tokenizer != NULL) {
        TRY(hub_open_tokenizer(settings->data.tokenizer, MAX_VOCAB, &blueprint->tokenizer));
        vocab = tokenizer_vocab(blueprint->tokenizer);
    }
    if (settings->data.vocab_size != SETTING_AUTO) {
        vocab = settings->data.vocab_size;
    }
    return settings_shape(settings, vocab, &blueprint->shape);
}

Status blueprint_open_verified(const Settings *settings, const char *checkpoint,
                               Blueprint *blueprint) {
    *blueprint = (Blueprint){0};
    return open_origin(settings, checkpoint, true, blueprint);
}

void blueprint_close(Blueprint *blueprint) {
    dataset_close(blueprint->dataset);
    tokenizer_destroy(blueprint->tokenizer);
    saved_model_close(&blueprint->origin);
    *blueprint = (Blueprint){0};
}

Status blueprint_open_data(Blueprint *blueprint, const Settings *settings) {
    if (settings->data.train.count == 0) {
        return BAD_INPUT("data.train is not set; under [data], write `train = FILE`");
    }
    const DataOptions options = settings_data(settings, blueprint->tokenizer);
    if (blueprint->has_origin) {
        return saved_model_open_data(&blueprint->origin, options, &blueprint->dataset);
    }
    TRY(dataset_open(&options, &blueprint->dataset));
    blueprint->shape.vocab = dataset_facts(blueprint->dataset)->vocab;
    return STATUS_OK;
}

Status blueprint_load(const Blueprint *blueprint, uint64_t seed, Weights *weights) {
    const DataFacts *data = blueprint->dataset != NULL ? dataset_facts(blueprint->dataset) : NULL;
    if (blueprint->has_origin) {
        return data != NULL && is_example(data->examples.kind) && !blueprint->is_resumed
                   ? load_with_end_token(&blueprint->origin, data->tokenizer, weights)
                   : weights_load(weights, saved_model_source(&blueprint->origin));
    }
    float *fresh;
    TRY(ALLOCATE(&fresh, weights->parameters->floats));
    parameters_initialize(weights->parameters, seed, data != NULL ? data->token_counts : NULL,
                          fresh);
    const Status status = weights_load(weights, flat_source(fresh));
    free(fresh);
    return status;
}
