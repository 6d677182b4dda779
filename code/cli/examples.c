#include "cli/examples.h"

#include "base/file.h"
#include "base/log.h"
#include "base/parse.h"
#include "base/size.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SUFFIX ".cfg"

// False if there is none: an installation has one, and so does a build folder.
static bool find_folder(char folder[PATH_MAX]) {
    static const char *const FROM_PROGRAM[] = {"share", OCTET_DATA_FROM_PROGRAM};
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) <= 0) {
        return false;
    }
    const int parent = (int)(basename(program) - program);
    for (int64_t i = 0; i < COUNT_OF(FROM_PROGRAM); i++) {
        char place[2 * PATH_MAX];
        snprintf(place, sizeof place, "%.*s%s/octet/cfg", parent, program, FROM_PROGRAM[i]);
        if (realpath(place, folder) != NULL) {
            return true;
        }
    }
    return false;
}

static int is_config(const struct dirent *entry) {
    return path_has_suffix(entry->d_name, SUFFIX);
}

json_t *example_names(void) {
    json_t *names = json_array();
    char folder[PATH_MAX];
    struct dirent **entries = NULL;
    const int count = find_folder(folder) ? scandir(folder, &entries, is_config, alphasort) : 0;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        json_array_append_new(names, json_stringn(name, strlen(name) - strlen(SUFFIX)));
        free(entries[i]);
    }
    free(entries);
    return names;
}

typedef enum { AS_NAMED, WITH_SUFFIX, EXAMPLE, NOWHERE } Place;

static bool is_file(const char *path) {
    return path_exists(path) && !path_is_folder(path);
}

// `path` gets the file, unless that is `config` itself or there is none.
static Place locate(const char *config, char path[PATH_MAX]) {
    if (config == NULL || is_file(config)) {
        return AS_NAMED;
    }
    if (snprintf(path, PATH_MAX, "%s" SUFFIX, config) < PATH_MAX && is_file(path)) {
        return WITH_SUFFIX;
    }
    char folder[PATH_MAX];
    const bool found = strchr(config, '/') == NULL && find_folder(folder) &&
                       snprintf(path, PATH_MAX, "%s/%s" SUFFIX, folder, config) < PATH_MAX &&
                       is_file(path);
    return found ? EXAMPLE : NOWHERE;
}

bool config_is_example(const char *config) {
    char path[PATH_MAX];
    return locate(config, path) == EXAMPLE;
}

const char *config_identity(const char *config, char path[PATH_MAX]) {
    return locate(config, path) == WITH_SUFFIX ? path : config;
}

// Adds to the message that a config is missing.
static Status offer_examples(const char *config) {
    json_t *names = example_names();
    Suggestion suggestion = {.typed = config};
    for (size_t i = 0; i < json_array_size(names); i++) {
        suggestion_offer(&suggestion, json_string_value(json_array_get(names, i)));
    }
    if (json_array_size(names) == 0) {
        error_set("%s; the example configs are missing too, as the program was moved without "
                  "`cmake --install`",
                  error_message());
    } else if (suggestion.nearest != NULL) {
        error_set("%s; did you mean the example \"%s\"?", error_message(), suggestion.nearest);
    }
    json_decref(names);
    return STATUS_BAD_INPUT;
}

Status config_load(const char *config, const char *const *overrides, Settings *settings) {
    char path[PATH_MAX];
    const Place place = locate(config, path);
    if (place == WITH_SUFFIX || place == EXAMPLE) {
        log_line("config  %s", path);
        return settings_load(path, overrides, settings);
    }
    const Status status = settings_load(config, overrides, settings);
    return place == NOWHERE && !path_exists(config) ? offer_examples(config) : status;
}
