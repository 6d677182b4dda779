#include "train/resume.h"

#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "data/charset.h"
#include "train/settings_table.h"
#include "train/sizing.h"

#include <inttypes.h>

static const double NOTABLE_JUMP = 1.05; // of the learning rate, up or down

static const char *or_nothing(const char *text) {
    return text != NULL && text[0] != '\0' ? text : "nothing";
}

static Status needs_other_moments(const char *key, const Checkpoint *checkpoint) {
    return BAD_INPUT("%s differs from that of %s, so its optimizer cannot go on; start a new run "
                     "with model.init=%s",
                     key, checkpoint->folder, checkpoint->folder);
}

// Before there was a data.encoding, files were taken as they are.
static Status keep_encoding(const SavedModel *saved, Settings *settings) {
    const char *before = json_text_at(saved->checkpoint.state.settings, "data.encoding");
    return settings->data.encoding == NULL && (before == NULL || charset_is_raw(before))
               ? settings_set(settings, "data.encoding", RAW_BYTES)
               : STATUS_OK;
}

// Before there was a data.verbatim, all examples were read that way, and on one day.
static Status keep_examples(const SavedModel *saved, Settings *settings) {
    const bool is_older = json_text_at(saved->checkpoint.state.settings, "data.verbatim") == NULL;
    const char *date = is_older ? "2024-07-26" : saved->settings.data.date;
    if (settings->data.verbatim == SETTING_AUTO) {
        settings->data.verbatim = is_older ? true : saved->settings.data.verbatim;
    }
    return settings->data.date == NULL && date != NULL ? settings_set(settings, "data.date", date)
                                                       : STATUS_OK;
}

Status resume_adopt(const SavedModel *saved, Settings *settings) {
    const Settings *before = &saved->settings;
    const Checkpoint *checkpoint = &saved->checkpoint;
    if (settings->data.edges == SETTING_AUTO) {
        settings->data.edges = before->data.edges;
    }
    if (settings->optimizer.kind == SETTING_AUTO) {
        settings->optimizer.kind = before->optimizer.kind;
    }
    if (settings->optimizer.kind != before->optimizer.kind) {
        return needs_other_moments("optimizer.kind", checkpoint);
    }
    if (strcmp(or_nothing(settings->train.freeze), or_nothing(before->train.freeze)) != 0) {
        return needs_other_moments("train.freeze", checkpoint);
    }
    settings_keep_fit(settings, before);
    TRY(keep_encoding(saved, settings));
    TRY(keep_examples(saved, settings));
    precision_inherit(&settings->precision, &before->precision);
    return STATUS_OK;
}

Status resume_check_steps(const SavedModel *saved, const Settings *settings) {
    const Checkpoint *checkpoint = &saved->checkpoint;
    if (settings->run.seconds == 0 && settings->train.steps < checkpoint->state.step) {
        return BAD_INPUT("train.steps is %" PRId64 ", and %s is already past that; raise it",
                         settings->train.steps, checkpoint->folder);
    }
    return STATUS_OK;
}

static Status report_setting(const Setting *setting, const json_t *stored,
                             const Settings *settings) {
    const char *before = json_text_at(stored, setting->key);
    char *now;
    TRY(setting_format(setting, settings, &now));
    if (before != NULL && strcmp(before, now) != 0) {
        log_line("changed %s from %s to %s", setting->key, or_nothing(before), or_nothing(now));
    }
    free(now);
    return STATUS_OK;
}

// The rate of the step after a checkpoint, or of the last one if the run ends there.
static double rate_at(const Settings *settings, const CheckpointState *state) {
    const bool ended = settings_progress(settings, state->step, state->seconds) == 1;
    const int64_t step = state->step - ended;
    const double seconds = state->seconds * (double)step / (double)state->step;
    return schedule_rate(&settings->schedule, step, settings_progress(settings, step, seconds));
}

static void report_rate(const Settings *before, const Settings *now, const CheckpointState *state) {
    const double old_rate = rate_at(before, state);
    const double new_rate = rate_at(now, state);
    const bool jumps = new_rate > old_rate * NOTABLE_JUMP || old_rate > new_rate * NOTABLE_JUMP;
    if (jumps && settings_progress(now, state->step, state->seconds) < 1) {
        log_line("warning: the learning rate jumps from %.3g to %.3g", old_rate, new_rate);
    }
}

Status resume_report(const SavedModel *saved, const Settings *settings, const DataFacts *data) {
    const CheckpointState *state = &saved->checkpoint.state;
    const Settings *before = &saved->settings;
    log_line("resuming from %s", saved->checkpoint.folder);
    for (const Setting *setting = SETTINGS; setting->key != NULL; setting++) {
        if (!setting_is_local(setting)) {
            TRY(report_setting(setting, state->settings, settings));
        }
    }
    report_rate(before, settings, state);
    if (data->fingerprint != state->data_fingerprint) {
        log_line("warning: the data has changed since that checkpoint");
    }
    if (settings->train.batch != before->train.batch ||
        settings->train.length != before->train.length ||
        settings->train.seed != before->train.seed) {
        log_line("warning: the order of the data changes, so samples of this epoch may repeat");
    }
    return STATUS_OK;
}
