// The settings of a run that has no config: a model and a schedule that suit the data's size and
// the device. doc/tutorial.md shows the table.
#pragma once

#include "train/settings.h"

// `settings` holds the data and the `overrides`, which are left as they are. The choice depends on
// the kind of device, but not on its speed or its threads. Says what it chose.
Status settings_suit_data(Settings *settings, const char *const *overrides, bool dry);

// Whether the list, which ends with NULL, sets that key.
bool overrides_hold(const char *const *overrides, const char *key);
