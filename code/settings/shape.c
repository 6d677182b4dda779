// The [model] settings as a ModelShape, and back.

#include "base/memory.h"
#include "settings/table.h"

#include <stdio.h>

_Static_assert((int)SHAPE_AUTO == (int)SETTING_AUTO, "the settings hold a ShapeChoice");

// Whether the setting is one of those that make up a ModelShape.
static bool is_of_shape(const Setting *setting) {
    return setting->offset < offsetof(Settings, model.context);
}

static Status check_value(const char *key, const char *asked, const char *actual,
                          const char *owner) {
    if (strcmp(asked, "auto") == 0 || strcmp(asked, actual) == 0) {
        return STATUS_OK;
    }
    if (strcmp(actual, "auto") == 0) {
        return BAD_INPUT("%s does not apply to %s", key, owner);
    }
    return BAD_INPUT("%s is %s, but %s has %s, and a shape cannot change", key, asked, owner,
                     actual);
}

static Status check_setting(const Setting *setting, const Settings *asked, const Settings *actual,
                            const char *owner) {
    char *asked_text;
    char *actual_text;
    TRY(setting_format(setting, asked, &asked_text));
    Status status = setting_format(setting, actual, &actual_text);
    if (status == STATUS_OK) {
        status = check_value(setting->key, asked_text, actual_text, owner);
    }
    free(asked_text);
    free(actual_text);
    return status;
}

Status settings_check_shape(const Settings *settings, const ModelShape *shape, const char *owner) {
    // The same dims may be spelt in many ways.
    Settings asked = *settings;
    DimsText dims;
    if (asked.model.shape.dims != NULL) {
        ModelShape parsed;
        TRY(shape_parse_dims(asked.model.shape.dims, &parsed));
        dims = shape_dims(&parsed);
        asked.model.shape.dims = dims.text;
    }
    Settings actual;
    Status status = settings_load(NULL, NULL, &actual);
    if (status == STATUS_OK) {
        status = settings_adopt_shape(&actual, shape);
    }
    for (const Setting *setting = SETTINGS; status == STATUS_OK && is_of_shape(setting);
         setting++) {
        status = check_setting(setting, &asked, &actual, owner);
    }
    settings_destroy(&actual);
    return status;
}

Status settings_shape(const Settings *settings, int64_t vocab, ModelShape *shape) {
    const ShapeChoice *choice = &settings->model.shape;
    const Family *family = family_of((Arch)count_or_default(choice->arch, ARCH_TSCALE));
    const Status status = family->resolve_shape(choice, shape);
    if (status != STATUS_OK) {
        error_prefix("[model]");
        return status;
    }
    shape->vocab = vocab;
    char owner[160];
    snprintf(owner, sizeof owner, "this %s model; use %s, or set model.arch", family->name,
             family->shape_keys);
    return settings_check_shape(settings, shape, owner);
}

Status settings_adopt_shape(Settings *settings, const ModelShape *shape) {
    settings->model.shape.arch = (int)shape->arch;
    return family_of(shape->arch)->spell_shape(shape, &settings->model.shape);
}
