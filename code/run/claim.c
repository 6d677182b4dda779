#include "run/claim.h"

#include "base/log.h"
#include "base/memory.h"
#include "run/disk_room.h"
#include "run/name.h"
#include "settings/config.h"
#include "store/checkpoint/run_folder.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const Settings *settings;
    bool is_run;     // octet has trained here before
    bool has_others; // files that are not a run's
} Survey;

static bool is_empty_file(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size == 0;
}

// What a kill left of an attempt to write the config.
static bool is_partial_config(const char *path) {
    return path_has_suffix(path, ".cfg" PARTIAL_SUFFIX) &&
           (is_empty_file(path) || file_starts_with(path, RUN_CONFIG_MARK));
}

static Status spare_data(const char *path, PathList data) {
    for (int64_t i = 0; i < data.count; i++) {
        if (same_file(path, data.items[i])) {
            return BAD_INPUT("%s is this run's data, and the run would write there; choose another "
                             "run.dir",
                             path);
        }
    }
    return STATUS_OK;
}

static Status judge_entry(const char *path, void *context) {
    Survey *survey = context;
    const char *name = basename(path);
    const bool is_journal = strcmp(name, METRICS_FILE) == 0 || strcmp(name, SAMPLES_FILE) == 0;
    bool is_ours = survey->is_run;
    if (!is_run_file_name(name) || is_whole_or_partial(name, RUN_CONFIG)) {
        survey->has_others |= !survey->is_run && !is_claim_name(name) && !is_partial_config(path);
        return STATUS_OK;
    }
    if (is_journal) {
        TRY(spare_data(path, survey->settings->data.train));
        TRY(spare_data(path, survey->settings->data.val));
        is_ours = is_empty_file(path) || (survey->is_run && metrics_file_is_ours(path));
    } else if (is_whole_or_partial(name, RUN_SECOND_CONFIG)) {
        is_ours = is_empty_file(path) || file_starts_with(path, RUN_CONFIG_MARK) ||
                  path_has_suffix(name, PARTIAL_SUFFIX);
    }
    if (!is_ours) {
        return BAD_INPUT("octet did not write %s, and a run needs that name; move it, or choose "
                         "another run.dir",
                         path);
    }
    return is_journal && access(path, W_OK) != 0
               ? BAD_INPUT("cannot write %s: %s", path, strerror(errno))
               : STATUS_OK;
}

static Status inspect(Run *run, int64_t last_step) {
    const char *folder = run->settings->run.dir;
    Survey survey = {.settings = run->settings, .is_run = last_step > 0 || folder_is_run(folder)};
    TRY(folder_visit(folder, judge_entry, &survey));
    char *config;
    TRY(path_join(folder, RUN_CONFIG, &config));
    const bool is_users =
        path_is_taken(config) && !(survey.is_run && file_starts_with(config, RUN_CONFIG_MARK));
    free(config);
    run->claim.config_name = is_users ? RUN_SECOND_CONFIG : run_config_name(folder);
    run->claim.is_guest =
        survey.has_others || (folder_is_run(folder) && !folder_is_only_run(folder));
    return STATUS_OK;
}

static Status lock(Run *run) {
    const char *folder = run->settings->run.dir;
    TRY(folder_lock_take(folder, &run->claim.lock));
    return run->claim.lock != NULL
               ? STATUS_OK
               : BAD_INPUT("another octet is training in %s; stop it, or choose another run.dir",
                           folder);
}

static Status name_new_folder(Run *run) {
    return run_name_unused(run->options.name, &run->claim.number, &run->settings->run.dir);
}

static Status check_unused(const Run *run, int64_t last_step) {
    if (last_step > 0 && !run->options.resume && run->options.resume_from == 0) {
        return BAD_INPUT("%s holds checkpoints, up to step %" PRId64
                         "; add --resume to go on, or choose another run.dir",
                         run->settings->run.dir, last_step);
    }
    return STATUS_OK;
}

Status run_claim_existing(Run *run, int64_t *last_step) {
    const RunOptions *options = &run->options;
    *last_step = 0;
    if (run->settings->run.dir == NULL) {
        run->claim.number = options->owner != NULL ? options->owner->last_number : 0;
        return name_new_folder(run);
    }
    const char *folder = run->settings->run.dir;
    if (!options->dry && path_is_folder(folder)) {
        TRY(lock(run));
    }
    TRY(run_folder_last_step(folder, last_step));
    Status status = check_unused(run, *last_step);
    if (status == STATUS_OK) {
        status = inspect(run, *last_step);
    }
    if (status == STATUS_BAD_INPUT && options->dry) {
        log_line("warning: %s", error_message());
        return STATUS_OK;
    }
    return status;
}

// Another run may have made the folder since it was looked at.
static Status make_folder(Run *run) {
    RunClaim *claim = &run->claim;
    claim->new_folders = path_missing_levels(run->settings->run.dir);
    if (claim->number > 0 && folder_make(RUNS_FOLDER) == STATUS_OK) {
        while (mkdir(run->settings->run.dir, 0777) != 0 && errno == EEXIST) {
            TRY(name_new_folder(run));
        }
    }
    // A folder that cannot be made is the setting's fault.
    return folder_make(run->settings->run.dir) == STATUS_OK ? STATUS_OK : STATUS_BAD_INPUT;
}

Status run_claim_new(Run *run) {
    if (run->claim.lock != NULL) {
        return STATUS_OK;
    }
    TRY(make_folder(run));
    TRY(lock(run));
    const char *folder = run->settings->run.dir;
    int64_t last_step;
    TRY(run_folder_last_step(folder, &last_step));
    if (last_step > 0 || folder_is_run(folder)) {
        return BAD_INPUT("another octet has just trained in %s", folder);
    }
    return inspect(run, 0);
}

static Status compose_heading(const Run *run, char **heading) {
    char *request = NULL;
    if (run->options.owner != NULL) {
        TRY(request_comment(run->options.owner->record, &request));
    }
    const Status status =
        text_format(heading, RUN_CONFIG_MARK "%s%s", run->claim.is_guest ? RUN_GUEST_MARK : "",
                    request != NULL ? request : "");
    free(request);
    return status;
}

static Status remove_partial_config(const char *config) {
    char *path;
    TRY(text_format(&path, "%s" PARTIAL_SUFFIX, config));
    const Status status = is_partial_config(path) ? path_remove(path) : STATUS_OK;
    free(path);
    return status;
}

// run.stop_after and run.new_data are about one sitting, and not about training from this file.
static Status write_config(const Run *run) {
    Settings whole_run = *run->settings;
    whole_run.run.stop_after = 0;
    whole_run.run.new_data = false;
    char *path;
    TRY(path_join(whole_run.run.dir, run->claim.config_name, &path));
    char *heading = NULL;
    Status status = compose_heading(run, &heading);
    if (status == STATUS_OK) {
        status = remove_partial_config(path);
    }
    if (status == STATUS_OK) {
        status = config_write(&whole_run, heading, path);
    }
    free(heading);
    free(path);
    return status;
}

Status run_claim_open(Run *run) {
    const char *folder = run->settings->run.dir;
    const int64_t step = run->progress.step;
    log_line("folder  %s", folder);
    TRY(folder_lock_confirm(run->claim.lock));
    TRY(folder_lock_sweep(run->claim.lock));
    TRY(run_folder_rewind(folder, step, run->best.is_displaced));
    TRY(disk_room_make(run, ROOM_FOR_METRICS));
    TRY(metrics_open(folder, step, &run->metrics));
    // Settings that take no step are not the run's.
    if (!run_has_steps_to_take(run) && run->options.resume_from == 0) {
        return STATUS_OK;
    }
    TRY(write_config(run));
    return run->settings->run.tensorboard ? metrics_start_events(&run->metrics, step) : STATUS_OK;
}

void run_claim_release(Run *run) {
    folder_lock_release(run->claim.lock);
    if (run->claim.new_folders > 0 && run->settings->run.dir != NULL) {
        folder_unmake(run->settings->run.dir, run->claim.new_folders);
    }
}
