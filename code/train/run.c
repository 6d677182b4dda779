#include "train/run.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "store/run_folder.h"
#include "train/config.h"
#include "train/resume.h"
#include "train/run_name.h"
#include "train/sample_text.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

static Status check_folder(Run *run, int64_t *last_step) {
    const bool resume = run->options.resume || run->options.resume_from > 0;
    if (run->settings->run.dir == NULL) {
        run->wants_new_folder = !resume;
        TRY(run_name_folder(run->options.name, !resume, &run->settings->run.dir));
    }
    const char *folder = run->settings->run.dir;
    if (!run->options.dry && !run->wants_new_folder && path_is_folder(folder)) {
        TRY(run_folder_lock(folder, &run->lock));
    }
    TRY(run_folder_last_step(folder, last_step));
    if (*last_step > 0 && !resume) {
        error_set("%s holds checkpoints, up to step %" PRId64
                  "; add --resume to go on, or choose another run.dir",
                  folder, *last_step);
        if (!run->options.dry) {
            return STATUS_BAD_INPUT;
        }
        log_line("warning: %s", error_message());
    }
    return STATUS_OK;
}

static Status open_blueprint(Run *run, int64_t last_step) {
    const char *folder = run->settings->run.dir;
    run->resumed = run->options.resume_from > 0 || (run->options.resume && last_step > 0);
    if (run->options.resume_from == 0) {
        return blueprint_open(run->settings, run->resumed ? folder : NULL, &run->blueprint);
    }
    char *path;
    TRY(run_folder_checkpoint_path(folder, run->options.resume_from, &path));
    Status status;
    if (path_exists(path)) {
        status = blueprint_open(run->settings, path, &run->blueprint);
    } else {
        status =
            BAD_INPUT("%s has no checkpoint of step %" PRId64, folder, run->options.resume_from);
    }
    free(path);
    return status;
}

static void log_plan(const Run *run) {
    const Settings *settings = run->settings;
    log_model(run->backend, &run->plan.model, run->plan.parameters);
    if (run->plan.trained_parameters != run->plan.parameters) {
        log_line("frozen  %s, which leaves %.2fM parameters to train", settings->train.freeze,
                 (double)run->plan.trained_parameters * 1e-6);
    }
    const ModelShape *shape = &run->plan.model.shape;
    if (shape->arch == ARCH_LLAMA && shape->width % shape->heads != 0) {
        log_line("warning: model.heads does not divide model.width, so transformers will refuse an "
                 "export of this model");
    }
    log_line("memory  %s", readable_bytes(run->plan.bytes).text);
    if (run->blueprint.dataset != NULL) {
        const DataFacts *data = dataset_facts(run->blueprint.dataset);
        const double sequences = (double)settings->train.steps * (double)settings->train.batch;
        char extent[48];
        snprintf(extent, sizeof extent, settings->run.seconds > 0 ? "for %g s" : "%.2f epochs",
                 settings->run.seconds > 0 ? settings->run.seconds
                                           : sequences / (double)data->epoch_sequences);
        log_line("data    %" PRId64 " tokens to train on (%s), %" PRId64 " to validate",
                 data->train_tokens, extent, data->val_tokens);
    }
}

Status run_plan(Settings *settings, const RunOptions *options, Run *run) {
    *run = (Run){.settings = settings,
                 .options = *options,
                 .progress = {.loss = NAN, .val_loss = NAN, .tokens_per_s = NAN},
                 .lock = -1};
    int64_t last_step;
    TRY(check_folder(run, &last_step));
    TRY(open_blueprint(run, last_step));
    if (run->blueprint.has_origin && settings->model.context == SETTING_AUTO) {
        settings->model.context = run->blueprint.origin.settings.model.context;
    }
    if (run->resumed) {
        TRY(resume_adopt(&run->blueprint.origin, settings));
        const CheckpointState *state = &run->blueprint.origin.checkpoint.state;
        run->progress =
            (RunProgress){state->step, state->loss, state->val_loss, state->seconds, NAN};
    }
    DeviceChoice device = settings_device(settings);
    device.plan_only = options->dry;
    TRY(device_open(&device, &run->backend));
    // The formats are checked before the data, which may take a while to read.
    TRY(model_resolve_precision(run->backend, run->blueprint.shape.arch, &settings->precision,
                                &run->plan.model.precision));
    if (options->dry && !run->resumed && settings->data.train.count == 0) {
        log_line("warning: data.train is not set, so this plan leaves the data unchecked");
    } else {
        TRY(blueprint_open_data(&run->blueprint, settings));
    }
    TRY(plan_training(run->backend, &run->blueprint.shape, settings, &run->plan));
    TRY(sample_text_check(run));
    log_plan(run);
    return run->resumed ? resume_report(&run->blueprint.origin, settings,
                                        dataset_facts(run->blueprint.dataset))
                        : STATUS_OK;
}

static Status fill_batch(void *context, int64_t step, const Batch *batch) {
    const Run *run = context;
    return dataset_train_batch(run->blueprint.dataset, step + run->settings->train.skip_batches, 0,
                               batch);
}

static Status create_trainer(Run *run) {
    TRY(trainer_create(run->backend, &run->plan, (BatchSource){fill_batch, run}, &run->trainer));
    TRY(blueprint_set_weights(&run->blueprint, run->plan.seed, run->backend,
                              trainer_lend_model(run->trainer)));
    if (!run->resumed) {
        return STATUS_OK;
    }
    const Checkpoint *checkpoint = &run->blueprint.origin.checkpoint;
    Optimizer *optimizer = trainer_optimizer(run->trainer);
    optimizer_set_updates(optimizer, checkpoint->state.updates);
    return checkpoint_load(checkpoint, CHECKPOINT_OPTIMIZER, run->backend,
                           optimizer_tensors(optimizer));
}

// Another run may have made the folder since it was looked at.
static Status claim_folder(Run *run) {
    if (run->wants_new_folder && folder_make(RUNS_FOLDER) == STATUS_OK) {
        while (mkdir(run->settings->run.dir, 0777) != 0 && errno == EEXIST &&
               path_exists(run->settings->run.dir)) {
            TRY(run_name_folder(run->options.name, true, &run->settings->run.dir));
        }
    }
    const char *folder = run->settings->run.dir;
    TRY(run_folder_lock(folder, &run->lock));
    int64_t last_step;
    TRY(run_folder_last_step(folder, &last_step));
    return last_step == 0 ? STATUS_OK : BAD_INPUT("another octet has just trained in %s", folder);
}

// run.stop_after is about one sitting: training from this file again goes to the end.
static Status write_config(const Run *run) {
    Settings whole_run = *run->settings;
    whole_run.run.stop_after = 0;
    char *path;
    TRY(path_join(whole_run.run.dir, "config.cfg", &path));
    const Status status = config_write(&whole_run, path);
    free(path);
    return status;
}

Status run_start(Run *run) {
    TRY(create_trainer(run));
    if (run->lock < 0) {
        TRY(claim_folder(run));
    }
    const char *folder = run->settings->run.dir;
    log_line("folder  %s", folder);
    TRY(run_folder_rewind(folder, run->progress.step));
    const ParameterList *parameters = model_parameters(trainer_lend_model(run->trainer));
    TRY(run_folder_check_space(folder, (size_t)parameters->floats * sizeof(float) +
                                           optimizer_bytes(&run->plan.optimizer, parameters)));
    TRY(write_config(run));
    TRY(metrics_open(folder, run->progress.step, &run->metrics));
    return run->settings->run.tensorboard ? metrics_start_events(&run->metrics, run->progress.step)
                                          : STATUS_OK;
}

static CheckpointContents describe(const Run *run) {
    const DataFacts *data = dataset_facts(run->blueprint.dataset);
    const Optimizer *optimizer = trainer_optimizer(run->trainer);
    const Tokenizer *tokenizer = data->tokenizer;
    const Text json = tokenizer != NULL ? tokenizer_json(tokenizer) : (Text){0};
    const TokenizerKind kind = json.size > 0 ? TOKENIZER_FILE : TOKENIZER_BYTES;
    return (CheckpointContents){
        .state = {.step = run->progress.step,
                  .updates = optimizer_updates(optimizer),
                  .data_position = run->progress.step + run->settings->train.skip_batches,
                  .data_fingerprint = data->fingerprint,
                  .vocab = run->blueprint.shape.vocab,
                  .tokenizer = tokenizer != NULL ? kind : TOKENIZER_NONE,
                  .loss = run->progress.loss,
                  .val_loss = run->progress.val_loss,
                  .seconds = run->progress.seconds},
        .backend = run->backend,
        .moments = optimizer_tensors(optimizer),
        .tokenizer_json = json,
        .tokenizer_config = json.size > 0 ? tokenizer_config(tokenizer) : (Text){0},
    };
}

Status run_save(Run *run) {
    const Settings *settings = run->settings;
    const Model *model = trainer_lend_model(run->trainer);
    TRY(metrics_sync(&run->metrics));
    CheckpointContents contents = describe(run);
    char *path;
    TRY(run_folder_checkpoint_path(settings->run.dir, run->progress.step, &path));
    Status status = name_weights(model_parameters(model), model_weights(model), &contents.weights);
    if (status == STATUS_OK) {
        status = config_to_json(settings, &contents.state.settings);
    }
    if (status == STATUS_OK) {
        status = checkpoint_save(path, &contents);
    }
    if (status == STATUS_OK) {
        log_line("saved %s", path);
    }
    json_decref(contents.state.settings);
    free(contents.weights.items);
    free(path);
    TRY(status);
    return settings->run.keep > 0 ? run_folder_prune(settings->run.dir, settings->run.keep)
                                  : STATUS_OK;
}

void run_close(Run *run) {
    metrics_close(&run->metrics);
    trainer_destroy(run->trainer);
    backend_close(run->backend);
    blueprint_close(&run->blueprint);
    if (run->lock >= 0) {
        close(run->lock);
    }
    *run = (Run){.lock = -1};
}
