#include "cli/command.h"
#include "selftest/selftest.h"
#include "settings/settings.h"

#include <inttypes.h>

enum { FILTER, THOROUGH, VERBOSE };

static Status report(Invocation *call, const Backend *backend, const SelftestResult *result) {
    if (result->passed + result->failed + result->skipped == 0) {
        return BAD_INPUT("no case has \"%s\" in its name; --verbose without --filter lists them",
                         call->flags[FILTER].text);
    }
    TRY(result_text(call, "device", backend->description));
    TRY(result_count(call, "passed", result->passed));
    TRY(result_count(call, "failed", result->failed));
    TRY(result_count(call, "skipped", result->skipped));
    if (!call->json) {
        printf("%s: %" PRId64 " passed, %" PRId64 " failed", backend->description, result->passed,
               result->failed);
        if (result->skipped > 0) {
            printf(", %" PRId64 " skipped for formats that it lacks", result->skipped);
        }
        printf("\n");
    }
    return result->failed == 0 ? STATUS_OK
                               : FAILED("%s computes wrong results, first in %s",
                                        backend->description, result->first_failure);
}

static Status test_device(Invocation *call, const Settings *settings) {
    const DeviceChoice device = settings_device(settings);
    const SelftestOptions options = {.filter = call->flags[FILTER].text,
                                     .thorough = call->flags[THOROUGH].given,
                                     .verbose = call->flags[VERBOSE].given};
    Backend *backend;
    TRY(device_open(&device, &backend));
    SelftestResult result;
    Status status = selftest_run(backend, &options, &result);
    if (status == STATUS_OK) {
        status = report(call, backend, &result);
    }
    backend_close(backend);
    return status;
}

static Status run(Invocation *call) {
    Settings settings;
    Status status = settings_load(NULL, call->overrides, &settings);
    if (status == STATUS_OK) {
        status = test_device(call, &settings);
    }
    settings_destroy(&settings);
    return status;
}

const Command selftest_command = {
    .name = "selftest",
    .summary = "check every operation on this machine's device against plain loops",
    .usage = "",
    .description =
        "Runs each kernel in every format that the device has, at sizes below, at and above a\n"
        "tile, and compares every element of its results. Exits 1 if any is wrong.\n"
        "run.device, run.isa and run.threads choose what is checked.\n",
    .takes_overrides = true,
    .flags =
        {
            [FILTER] =
                {.name = "filter",
                 .kind = FLAG_TEXT,
                 .placeholder = "TEXT",
                 .help =
                     "only cases with this in their name, such as linear/int8; * is a wildcard"},
            [THOROUGH] = {.name = "thorough",
                          .kind = FLAG_SWITCH,
                          .help = "add more and larger sizes"},
            [VERBOSE] = {.name = "verbose", .kind = FLAG_SWITCH, .help = "list every case"},
        },
    .run = run,
};
