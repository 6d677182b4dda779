// The formats of a run that starts from a model. Rank 0 chooses, and the others follow.

#include "base/memory.h"
#include "load/safe_formats.h"
#include "run/run.h"

static Status choose(Run *run) {
    Settings *settings = run->settings;
    Page page = {0};
    if (settings->precision.matmul == PRECISION_AUTO) {
        TRY(page_of_dataset(run->blueprint.dataset, settings->train.length, &page));
    }
    return safe_formats_choose(&run->blueprint.origin, run->backend, &page, &settings->precision);
}

// Only what was left open is taken over, so that ranks with other settings are still refused.
static Status follow(Run *run) {
    Team *team = run->options.team;
    SavedModel *origin = &run->blueprint.origin;
    PrecisionChoice *own = &run->settings->precision;
    PrecisionChoice first = *own;
    TRY(team_broadcast(team, &first, sizeof first));
    precision_inherit(own, &first);
    if (!precision_has_int8(&first) || first.rotate != true) {
        return STATUS_OK;
    }
    int64_t count = origin->parameters.matmul_count;
    TRY(team_broadcast(team, &count, sizeof count));
    if (count != origin->parameters.matmul_count) {
        return BAD_INPUT("model.init must be the same model on every machine");
    }
    if (origin->outliers == NULL) {
        TRY(ALLOCATE(&origin->outliers, count));
    }
    return team_broadcast(team, origin->outliers, (size_t)count * sizeof *origin->outliers);
}

Status run_choose_formats(Run *run) {
    if (team_leads(run->options.team)) {
        TRY(choose(run));
    }
    return follow(run);
}
