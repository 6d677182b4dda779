// Settings as a config file, and as the JSON that a checkpoint holds.
#pragma once

#include "base/run_files.h"
#include "settings/settings.h"

#include <jansson.h>
#include <stdio.h>

enum { MOST_CONFIG_BYTES = 1 << 20 };

#define NO_BREAK_SPACE "\xc2\xa0"

// The quote that closes the one that starts `text`, or NULL. Inside, a doubled one stands for
// itself.
const char *closing_quote(const char *text);

// Sets what the file sets. An error gives the file and the line.
Status config_read(const char *path, Settings *settings);

// Every setting, in a form that config_read takes; if `explained`, each under its meaning.
Status config_print(const Settings *settings, bool explained, FILE *stream);

// The same, to a file, after a heading of comment lines.
Status config_write(const Settings *settings, const char *heading, const char *path);

// An object from "section.key" to the value's text. Reading it leaves [run] alone.
Status config_to_json(const Settings *settings, json_t **object);
Status config_from_json(json_t *object, Settings *settings);
