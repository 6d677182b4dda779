// The runs of a report: found, read, named, and given a style of line.
#pragma once

#include "report/history.h"

typedef struct {
    char *real_path;  // absolute, and without links
    const char *name; // the end of that, enough to tell the runs apart
    History history;
    int style; // runs that differ only in their seed share one, unless all do
} Entry;

typedef struct {
    Entry *entries;
    int64_t count, capacity;
} Roster;

// Each path is what history_read takes, or a folder with runs somewhere inside it. Close `roster`
// even if this fails.
Status roster_open(const char *const *paths, int64_t count, Roster *roster);
void roster_close(Roster *roster);

// A setting's value; NULL if the run's settings are unknown.
const char *entry_setting(const Entry *entry, const char *key);

// What the entry's style stands for in a chart of this series, which the caller frees. Leaves
// `*legend` alone unless the entry is the first of its style with points there.
Status roster_legend(const Roster *roster, const Entry *entry, SeriesKind series, char **legend);
