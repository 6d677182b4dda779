// The example configs that come with the program, and can stand as CONFIG by their bare names.
#pragma once

#include "settings/settings.h"

#include <jansson.h>
#include <limits.h>

// settings_load for a CONFIG operand, which is the first there is of: the file `config`, that name
// with ".cfg", and the example of that name. NULL stands for no config.
Status config_load(const char *config, const char *const *overrides, Settings *settings);

// Whether config_load would take an example.
bool config_is_example(const char *config);

// What tells one config from another: its file, which may be put in `path`, or an example's name.
const char *config_identity(const char *config, char path[PATH_MAX]);

// A new array of their names, which is empty if the program has been moved away from them.
json_t *example_names(void);
