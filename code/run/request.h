// How a run was asked for: by which config, on which data, with which arguments. A run's config
// file records this in a comment, so that the same request finds the run again.
#pragma once

#include "settings/settings.h"

#include <jansson.h>

typedef struct {
    const char *name;             // for a folder under runs/, if run.dir is auto
    const char *config;           // a file, an example's name, or NULL
    const char *const *overrides; // ends with NULL, or is NULL
    bool names_data;              // as --data does
    bool inherits;                // what it leaves unsaid is taken from the run that it resumes
    bool resume, rewinds;         // --resume, and --resume-from
} RunRequest;

// The keys of a record. Paths are relative to the working folder if they lie in it.
#define REQUEST_CONFIG "config"
#define REQUEST_DATA "data"
#define REQUEST_DATA_SAMPLE "data_sample" // a hash that finds the same files under other names
#define REQUEST_ARGUMENTS "arguments"     // an object: the settings that the command line gave
#define REQUEST_CHOSEN "chosen"           // likewise: those that the config did not leave auto
#define REQUEST_IS_JOB "job"              // the run began with --resume

// `settings` are those of the request, before any is chosen for it. The caller releases `record`
// even if this fails.
Status request_record(const RunRequest *request, const Settings *settings, json_t **record);

// config_to_json, with paths as a record has them.
Status request_settings(const Settings *settings, json_t **object);

// For a request whose config is the run's own copy, and so stands in for the `earlier` one.
Status request_keep_source(const json_t *earlier, json_t *record);

// The record as a line of a config file, which the caller frees.
Status request_comment(const json_t *record, char **line);

// NULL if the config file has none, as those of 0.2.1 do not.
Status request_read(const char *config, json_t **record);

static inline json_t *request_argument(const json_t *record, const char *key) {
    return json_object_get(json_object_get(record, REQUEST_ARGUMENTS), key);
}
