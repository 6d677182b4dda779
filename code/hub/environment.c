#include "hub/environment.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/parse.h"
#include "base/text.h"

#include <math.h>
#include <strings.h>

enum { MOST_TOKEN_BYTES = 8192, USUAL_SECONDS = 10, MOST_SECONDS = 86400 };

// NULL if it is unset or empty.
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value != NULL && value[0] != '\0' ? value : NULL;
}

static const char *variable_or_older(const char *name, const char *older_name) {
    return variable(name) != NULL ? variable(name) : variable(older_name);
}

static bool is_true(const char *value) {
    return value != NULL && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                             strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

// `path` and then `rest`, with a leading ~ expanded. NULL if that needs a HOME and there is none.
static Status expand(const char *path, const char *rest, char **expanded) {
    *expanded = NULL;
    if (path[0] != '~' || (path[1] != '/' && path[1] != '\0')) {
        return text_format(expanded, "%s%s", path, rest);
    }
    const char *home = variable("HOME");
    return home != NULL ? text_format(expanded, "%s%s%s", home, path + 1, rest) : STATUS_OK;
}

// The path that is `chosen`, or else `name` in Hugging Face's own folder.
static Status locate(const char *chosen, const char *name, char **path) {
    if (chosen != NULL) {
        return expand(chosen, "", path);
    }
    const char *home = variable("HF_HOME");
    const char *caches = variable("XDG_CACHE_HOME");
    char rest[32];
    stpcpy(stpcpy(rest, home != NULL ? "/" : "/huggingface/"), name);
    return home != NULL ? expand(home, rest, path)
                        : expand(caches != NULL ? caches : "~/.cache", rest, path);
}

// Anything but visible ASCII could end the header that carries it.
static Status take_token(Text text, const char *source, char **token) {
    text = text_after_spaces(text);
    while (text.size > 0 && is_ascii_space(text.bytes[text.size - 1])) {
        text.size--;
    }
    for (size_t i = 0; i < text.size; i++) {
        if ((uint8_t)text.bytes[i] <= ' ' || (uint8_t)text.bytes[i] > '~') {
            return BAD_INPUT("%s must hold one token, and nothing else", source);
        }
    }
    return text.size > 0 ? text_format(token, "%.*s", (int)text.size, text.bytes) : STATUS_OK;
}

static Status read_token(char **token) {
    const char *given = variable_or_older("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (given != NULL) {
        return take_token(text_of(given), "HF_TOKEN", token);
    }
    char *path;
    TRY(locate(variable("HF_TOKEN_PATH"), "token", &path));
    char bytes[MOST_TOKEN_BYTES];
    const size_t size = path != NULL ? file_read_start(path, bytes, sizeof bytes) : 0;
    const Status status = size > 0 ? take_token((Text){bytes, size}, path, token) : STATUS_OK;
    free(path);
    return status;
}

static Status read_seconds(const char *name, double *seconds) {
    *seconds = 0;
    const char *value = variable(name);
    const Status status = value != NULL ? parse_number(value, (Range){0}, seconds) : STATUS_OK;
    if (status != STATUS_OK) {
        error_prefix("%s", name);
    }
    *seconds = *seconds > 0 ? fmin(*seconds, MOST_SECONDS) : USUAL_SECONDS;
    return status;
}

Status hub_environment_read(HubEnvironment *environment) {
    *environment = (HubEnvironment){
        .is_offline = is_true(variable_or_older("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))};
    TRY(locate(variable_or_older("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub",
               &environment->cache));
    if (environment->cache == NULL) {
        return BAD_INPUT("there is no folder for Hugging Face's cache; set HOME or HF_HOME");
    }
    const char *endpoint = variable("HF_ENDPOINT");
    Text url = text_of(endpoint != NULL ? endpoint : "https://huggingface.co");
    while (url.size > 0 && url.bytes[url.size - 1] == '/') {
        url.size--;
    }
    TRY(text_format(&environment->endpoint, "%.*s", (int)url.size, url.bytes));
    TRY(read_seconds("HF_HUB_ETAG_TIMEOUT", &environment->look_up_seconds));
    TRY(read_seconds("HF_HUB_DOWNLOAD_TIMEOUT", &environment->download_seconds));
    return environment->is_offline || is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
               ? STATUS_OK
               : read_token(&environment->token);
}

void hub_environment_release(HubEnvironment *environment) {
    free(environment->cache);
    free(environment->endpoint);
    free(environment->token);
    *environment = (HubEnvironment){0};
}
