#include "hub/name.h"

#include "base/file.h"
#include "base/size.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

bool is_hub_name(const char *text) {
    return text != NULL && strncmp(text, HUB_PREFIX, strlen(HUB_PREFIX)) == 0;
}

bool is_hash(const char *text, int digits) {
    return strspn(text, "0123456789abcdef") == (size_t)digits && text[digits] == '\0';
}

// The end of the ORG or NAME that starts `text`, or NULL. The cache joins the two with "--".
static const char *skip_part(const char *text) {
    const size_t size = strspn(text, HUB_NAME_CHARACTERS);
    const bool is_good = size > 0 && size <= MOST_NAME_PART && strchr(".-", text[0]) == NULL &&
                         strchr(".-", text[size - 1]) == NULL &&
                         memmem(text, size, "--", 2) == NULL;
    return is_good ? text + size : NULL;
}

// It may have slashes, as refs/pr/1 does.
static bool is_revision(const char *text) {
    const size_t size = strlen(text);
    return size > 0 && size <= MOST_REVISION && strspn(text, HUB_NAME_CHARACTERS "/+") == size &&
           strchr("./", text[0]) == NULL && text[size - 1] != '/' && strstr(text, "/.") == NULL &&
           strstr(text, "//") == NULL;
}

// `text` has no prefix.
static bool split(const char *text, HubName *name) {
    const char *slash = skip_part(text);
    const char *end = slash != NULL && *slash == '/' ? skip_part(slash + 1) : NULL;
    if (end == NULL || (*end != '\0' && (*end != '@' || !is_revision(end + 1)))) {
        return false;
    }
    snprintf(name->repository, sizeof name->repository, "%.*s", (int)(end - text), text);
    snprintf(name->revision, sizeof name->revision, "%s", *end == '@' ? end + 1 : "main");
    return true;
}

static bool parses(const char *text, HubName *name) {
    return is_hub_name(text) && split(text + strlen(HUB_PREFIX), name);
}

Status hub_name_parse(const char *text, HubName *name) {
    return parses(text, name) ? STATUS_OK
                              : BAD_INPUT("%s is not hf:ORG/NAME or hf:ORG/NAME@REVISION, such as "
                                          "hf:openai-community/gpt2; for a path, write ./%s",
                                          text, text);
}

bool hub_name_covers(const char *asked, const char *pinned) {
    HubName loose;
    HubName exact;
    return parses(asked, &loose) && parses(pinned, &exact) && is_commit(exact.revision) &&
           strcmp(loose.repository, exact.repository) == 0 &&
           (!is_commit(loose.revision) || strcmp(loose.revision, exact.revision) == 0);
}

// Settings make their paths absolute, so this takes what follows the last folder that exists.
static const char *missing_part(const char *path) {
    const char *rest = path;
    for (const char *slash = strchr(path, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash + 1 - path), path);
        rest = path_exists(folder) ? slash + 1 : rest;
    }
    return rest;
}

static bool names_a_file(const char *path) {
    static const char *const SUFFIXES[] = {".json", ".cfg", ".gguf", ".safetensors"};
    bool found = false;
    for (int64_t i = 0; i < COUNT_OF(SUFFIXES); i++) {
        found |= path_has_suffix(path, SUFFIXES[i]);
    }
    return found;
}

Status with_hub_hint(const char *path, Status status) {
    if (status != STATUS_BAD_INPUT || path == NULL || names_a_file(path)) {
        return status;
    }
    const char *rest = missing_part(path);
    HubName name;
    if (split(rest, &name)) {
        error_set("%s; if it is on the Hugging Face hub, write " HUB_PREFIX "%s", error_message(),
                  rest);
    }
    return status;
}
