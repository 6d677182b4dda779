#include "train/saved_model.h"

#include "base/file.h"
#include "base/memory.h"
#include "store/run_folder.h"
#include "train/config.h"

#include <inttypes.h>

static Status open_checkpoint(const char *path, CheckpointNeed need, Checkpoint *checkpoint) {
    if (!path_is_folder(path)) {
        return BAD_INPUT("%s %s; a model is a run folder, or a checkpoint folder inside one", path,
                         path_exists(path) ? "is not a folder" : "does not exist");
    }
    char *state;
    TRY(path_join(path, CHECKPOINT_STATE, &state));
    const bool is_checkpoint = path_exists(state);
    free(state);
    return is_checkpoint ? checkpoint_open(path, need, checkpoint)
                         : run_folder_open_newest(path, need, checkpoint);
}

static Status open_tokenizer(const Checkpoint *checkpoint, Tokenizer **tokenizer) {
    if (checkpoint->state.tokenizer != TOKENIZER_FILE) {
        const bool bytes = checkpoint->state.tokenizer == TOKENIZER_BYTES;
        return bytes ? tokenizer_open("bytes", tokenizer) : STATUS_OK;
    }
    char *path;
    TRY(path_join(checkpoint->folder, CHECKPOINT_TOKENIZER, &path));
    const Status status = tokenizer_open(path, tokenizer);
    free(path);
    return status;
}

static Status check_vocab(const SavedModel *saved) {
    if (saved->tokenizer != NULL && tokenizer_vocab(saved->tokenizer) > saved->shape.vocab) {
        return BAD_INPUT("the tokenizer has %" PRId64 " tokens, and the model in %s only %" PRId64,
                         tokenizer_vocab(saved->tokenizer), saved->checkpoint.folder,
                         saved->shape.vocab);
    }
    return STATUS_OK;
}

static Status open_model(const char *path, CheckpointNeed need, SavedModel *saved) {
    *saved = (SavedModel){0};
    TRY(open_checkpoint(path, need, &saved->checkpoint));
    TRY(settings_load(NULL, NULL, &saved->settings));
    const Status status = config_from_json(saved->checkpoint.state.settings, &saved->settings);
    if (status != STATUS_OK) {
        error_prefix("%s/" CHECKPOINT_STATE, saved->checkpoint.folder);
        return status;
    }
    // The file that this named may be gone; the checkpoint has its own copy.
    TRY(settings_set(&saved->settings, "data.tokenizer", "auto"));
    TRY(settings_shape(&saved->settings, saved->checkpoint.state.vocab, &saved->shape));
    TRY(parameters_create(&saved->shape, &saved->parameters));
    TRY(open_tokenizer(&saved->checkpoint, &saved->tokenizer));
    return check_vocab(saved);
}

Status saved_model_open(const char *path, const char *const *overrides, SavedModel *saved) {
    TRY(open_model(path, NEED_MODEL, saved));
    TRY(settings_override(&saved->settings, overrides));
    return saved_model_reconcile(saved, &saved->settings);
}

Status saved_model_open_to_resume(const char *path, SavedModel *saved) {
    return open_model(path, NEED_OPTIMIZER, saved);
}

void saved_model_close(SavedModel *saved) {
    tokenizer_destroy(saved->tokenizer);
    parameters_destroy(&saved->parameters);
    settings_destroy(&saved->settings);
    checkpoint_close(&saved->checkpoint);
    *saved = (SavedModel){0};
}

static Status reconcile_tokenizer(SavedModel *saved, const char *name) {
    if (saved->tokenizer == NULL) {
        TRY(tokenizer_open(name, &saved->tokenizer));
        return check_vocab(saved);
    }
    Tokenizer *named;
    TRY(tokenizer_open(name, &named));
    const bool same = tokenizer_fingerprint(named) == tokenizer_fingerprint(saved->tokenizer);
    tokenizer_destroy(named);
    if (!same) {
        return BAD_INPUT("data.tokenizer = %s is not the tokenizer of the model in %s; leave it "
                         "auto to use the model's",
                         name, saved->checkpoint.folder);
    }
    return STATUS_OK;
}

Status saved_model_reconcile(SavedModel *saved, const Settings *settings) {
    const char *folder = saved->checkpoint.folder;
    char *owner;
    TRY(text_format(&owner, "the model in %s", folder));
    const Status status = settings_check_shape(settings, &saved->shape, owner);
    free(owner);
    TRY(status);
    const int64_t vocab = settings->data.vocab_size;
    if (vocab != SETTING_AUTO && vocab != saved->shape.vocab) {
        return BAD_INPUT("data.vocab_size is %" PRId64 ", but the model in %s has %" PRId64
                         " tokens, and a shape cannot change",
                         vocab, folder, saved->shape.vocab);
    }
    const char *tokenizer = settings->data.tokenizer;
    return tokenizer != NULL ? reconcile_tokenizer(saved, tokenizer) : STATUS_OK;
}

Status saved_model_open_data(const SavedModel *saved, DataOptions options, Dataset **dataset) {
    options.tokenizer = saved->tokenizer;
    options.vocab_size = saved->shape.vocab;
    TRY(dataset_open(&options, dataset));
    // Text would be read as bytes, which this model's ids may not stand for.
    if (saved->tokenizer == NULL && dataset_facts(*dataset)->tokenizer != NULL) {
        dataset_close(*dataset);
        *dataset = NULL;
        return saved_model_need_tokenizer(saved);
    }
    return STATUS_OK;
}

int64_t saved_model_context(const SavedModel *saved) {
    const int64_t context = saved->settings.model.context;
    return context != SETTING_AUTO ? context : saved->settings.train.length;
}

Status saved_model_need_tokenizer(const SavedModel *saved) {
    if (saved->tokenizer == NULL) {
        return BAD_INPUT("the model in %s was trained on bare token files; name the tokenizer that "
                         "made them with data.tokenizer=FILE, or data.tokenizer=bytes",
                         saved->checkpoint.folder);
    }
    return STATUS_OK;
}

Status name_weights(const ParameterList *parameters, float *weights, NamedTensors *tensors) {
    TRY(ALLOCATE(&tensors->items, parameters->count));
    tensors->count = parameters->count;
    for (int64_t i = 0; i < parameters->count; i++) {
        const Parameter *parameter = &parameters->items[i];
        NamedTensor *named = &tensors->items[i];
        snprintf(named->name, sizeof named->name, "%s", parameter->name);
        named->tensor =
            tensor_of_floats(weights + parameter->offset, parameter->rows, parameter->cols);
        named->is_vector = parameter->is_vector;
    }
    return STATUS_OK;
}

static Status load_weights(const SavedModel *saved, Backend *backend, float *weights) {
    NamedTensors tensors;
    TRY(name_weights(&saved->parameters, weights, &tensors));
    const Status status = checkpoint_load(&saved->checkpoint, CHECKPOINT_MODEL, backend, tensors);
    free(tensors.items);
    return status;
}

Status saved_model_read_weights(const SavedModel *saved, float **weights) {
    TRY(ALLOCATE(weights, saved->parameters.floats));
    const Status status = load_weights(saved, NULL, *weights);
    if (status != STATUS_OK) {
        free(*weights);
        *weights = NULL;
    }
    return status;
}

Status saved_model_upload(const SavedModel *saved, Backend *backend, Model *model) {
    TRY(load_weights(saved, backend, model_weights(model)));
    model_pack_weights(model);
    return STATUS_OK;
}
