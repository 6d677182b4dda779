// Which run is whose. doc/training.md gives the rules.
#pragma once

#include "run/request.h"

typedef struct {
    json_t *record;  // of this request, for the run's config file
    json_t *earlier; // of the last sitting of the run that is resumed; NULL if unknown
    int last_number; // of this request's folders under runs/; a new one comes after it
} RunOwner;

// If the request resumes and run.dir is auto, sets it to the folder of the request's own run,
// should there be one. Refuses to resume a run of another config in a folder that both configs
// name. Writes nothing. Close `owner` even if this fails.
Status run_owner_open(const RunRequest *request, Settings *settings, RunOwner *owner);
void run_owner_close(RunOwner *owner); // accepts a zeroed one

// Whether the data's files are those of the last sitting, as far as a sample of them shows.
bool run_owner_has_same_files(const RunOwner *owner);
