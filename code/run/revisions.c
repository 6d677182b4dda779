#include "run/revisions.h"

#include "base/json.h"
#include "base/memory.h"
#include "hub/hub.h"

Status revisions_pin(Settings *settings) {
    TRY(hub_pin(&settings->model.init, HUB_MODEL));
    return hub_pin(&settings->data.tokenizer, HUB_TOKENIZER);
}

static Status adopt(char **name, const char *pinned) {
    if (!hub_name_covers(*name, pinned)) {
        return STATUS_OK;
    }
    char *copy;
    TRY(text_format(&copy, "%s", pinned));
    free(*name);
    *name = copy;
    return STATUS_OK;
}

static Status share(Team *team, char **name) {
    char *first;
    Status status = team_share(team, *name != NULL ? *name : "", &first);
    if (status == STATUS_OK) {
        status = adopt(name, first);
    }
    free(first);
    return status;
}

Status revisions_share(Team *team, Settings *settings) {
    TRY(share(team, &settings->model.init));
    return share(team, &settings->data.tokenizer);
}

Status revisions_keep(const json_t *stored, Settings *settings) {
    TRY(adopt(&settings->model.init, json_text_at(stored, "model.init")));
    return adopt(&settings->data.tokenizer, json_text_at(stored, "data.tokenizer"));
}
