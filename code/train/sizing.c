#include "train/sizing.h"

#include "base/log.h"
#include "base/size.h"
#include "data/estimate.h"
#include "dist/launcher.h"
#include "train/blueprint.h"

#include <stdio.h>
#include <strings.h>

typedef struct {
    int64_t least_tokens; // of data
    int64_t width, layers, length, batch;
    int64_t passes;     // over the data
    int64_t most_steps; // about 20 tokens for each parameter; beyond that a larger model pays more
    double tscale_lr, adamw_lr;
    int64_t micro_batch_tokens; // with these, any size fits a card of 8 GB
} Size;

static const Size SIZES[] = {
    {0, 128, 2, 64, 4, 6, 2000, 0.02, 2e-3, 8192},
    {50000, 128, 4, 64, 16, 5, 10000, 0.02, 2e-3, 8192},
    {500000, 256, 4, 128, 16, 3, 25000, 0.02, 2e-3, 8192},
    {3000000, 256, 4, 128, 32, 3, 12000, 0.01, 2e-3, 8192},
    // The rest are too slow for a CPU.
    {10000000, 384, 6, 256, 64, 3, 12000, 0.01, 1e-3, 16384},
    {100000000, 512, 12, 512, 64, 2, 20000, 0.01, 1e-3, 8192},
    {1000000000, 768, 16, 1024, 96, 1, 25000, 0.01, 6e-4, 4096},
};

static const Size FINE_TUNING = {
    .length = 512, .batch = 8, .passes = 3, .most_steps = 5000, .micro_batch_tokens = 1024};

enum {
    CPU_SIZES = 4,
    EXAMPLE_LENGTH = 512, // an example is not cut into windows, so it needs room
    LEAST_SEQUENCES = 8,  // in the data
    LEAST_STEPS = 20,
    VALIDATIONS = 10, // in a run
};

typedef struct {
    Settings *settings;
    const char *const *overrides;
    Status status;    // the first failure sticks
    char chosen[512]; // as it would be typed
} Chooser;

bool overrides_hold(const char *const *overrides, const char *key) {
    for (; *overrides != NULL; overrides++) {
        if (strncasecmp(*overrides, key, strlen(key)) == 0 && (*overrides)[strlen(key)] == '=') {
            return true;
        }
    }
    return false;
}

static bool is_given(const Chooser *chooser, const char *key) {
    return overrides_hold(chooser->overrides, key);
}

static void choose_text(Chooser *chooser, const char *key, const char *value) {
    if (chooser->status == STATUS_OK && !is_given(chooser, key)) {
        const size_t used = strlen(chooser->chosen);
        snprintf(chooser->chosen + used, sizeof chooser->chosen - used, " %s=%s", key, value);
        chooser->status = settings_set(chooser->settings, key, value);
    }
}

static void choose(Chooser *chooser, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.10g", value);
    choose_text(chooser, key, text);
}

static const Size *size_for(int64_t tokens, bool is_gpu) {
    const Size *size = SIZES + (is_gpu ? COUNT_OF(SIZES) : CPU_SIZES) - 1;
    while (size->least_tokens > tokens) {
        size--;
    }
    return size;
}

// tscale and llama each get the rate for their own optimizer; any other pairing keeps its default.
static void choose_model(Chooser *chooser, const Size *size, Arch arch) {
    const Settings *settings = chooser->settings;
    if (arch == ARCH_TSCALE) {
        DimsText dims;
        snprintf(dims.text, sizeof dims.text, "e%dh%dd%dw%d", (int)size->width,
                 (int)size->width / 128, (int)size->layers, (int)settings->train.length);
        choose_text(chooser, "model.dims", dims.text);
    } else {
        if (!is_given(chooser, "model.heads") && !is_given(chooser, "model.kv_heads")) {
            choose(chooser, "model.width", (double)size->width);
        }
        choose(chooser, "model.layers", (double)size->layers);
    }
    if (!is_given(chooser, "optimizer.kind") && (arch == ARCH_TSCALE || arch == ARCH_LLAMA)) {
        choose(chooser, "optimizer.lr", arch == ARCH_LLAMA ? size->adamw_lr : size->tscale_lr);
    }
}

static int64_t suitable_length(const Size *size, const Blueprint *blueprint, DataEstimate data) {
    if (data.is_examples) {
        return max_i64(size->length, EXAMPLE_LENGTH);
    }
    int64_t length = size->length;
    if (blueprint->has_origin) {
        length = min_i64(length, saved_model_context(&blueprint->origin));
    } else if (blueprint->shape.arch == ARCH_LLAMA) {
        length *= 2; // llama.cpp slides no window, so this is all the text that it can write well
    }
    return max_i64(min_i64(length, data.tokens / LEAST_SEQUENCES), 1);
}

// A step has the same number of tokens whatever the length, and at most a quarter of the data.
static void choose_batch(Chooser *chooser, const Size *size, int64_t tokens) {
    const Settings *settings = chooser->settings;
    const int64_t length = settings->train.length;
    const int64_t step_tokens = min_i64(size->batch * size->length, tokens / 4);
    choose(chooser, "train.batch", (double)max_i64(step_tokens / length, 1));
    const int64_t at_once = size->micro_batch_tokens;
    if (settings->train.batch * length > at_once) {
        choose(chooser, "train.micro_batch", (double)max_i64(at_once / length, 1));
    }
}

// To two figures, so that a small change in the data or in its estimate changes nothing.
static int64_t round_figure(int64_t count) {
    int64_t unit = 1;
    while (count / unit >= 100) {
        unit *= 10;
    }
    return (count + unit / 2) / unit * unit;
}

static void choose_schedule(Chooser *chooser, const Size *size, int64_t tokens) {
    const Settings *settings = chooser->settings;
    const int64_t seen =
        min_i64(size->passes * tokens, size->most_steps * size->batch * size->length);
    const int64_t wanted = seen / (settings->train.batch * settings->train.length);
    choose(chooser, "train.steps", (double)round_figure(max_i64(wanted, LEAST_STEPS)));
    const int64_t steps = settings->train.steps;
    const int64_t warmup = min_i64(max_i64(steps / 100, settings->schedule.warmup), steps / 4);
    choose(chooser, "optimizer.warmup", (double)warmup);
    choose(chooser, "train.eval_every", (double)ceil_div(steps, VALIDATIONS));
}

static Status find_gpu(const Settings *settings, bool dry, bool *is_gpu) {
    DeviceChoice device = settings_device(settings);
    device.plan_only = dry;
    device.local = launcher_find().place; // so that not every rank wakes the first GPU
    Backend *backend;
    TRY(device_open(&device, &backend));
    *is_gpu = backend->is_gpu;
    backend_close(backend);
    return STATUS_OK;
}

static Status choose_all(Chooser *chooser, const Blueprint *blueprint, bool is_gpu) {
    const bool tuning = blueprint->has_origin;
    DataOptions options = settings_data(chooser->settings, tuning ? blueprint->origin.tokenizer
                                                                  : blueprint->tokenizer);
    options.vocab_size = tuning ? blueprint->shape.vocab : options.vocab_size;
    DataEstimate data;
    TRY(data_estimate(&options, &data));
    const Size *size = tuning ? &FINE_TUNING : size_for(data.tokens, is_gpu);
    choose(chooser, "train.length", (double)suitable_length(size, blueprint, data));
    choose_batch(chooser, size, data.tokens);
    if (chooser->settings->run.seconds == 0) {
        choose_schedule(chooser, size, data.tokens);
    }
    if (!tuning) {
        choose_model(chooser, size, blueprint->shape.arch);
    }
    if (chooser->status == STATUS_OK && chooser->chosen[0] != '\0') {
        log_line("chose  %s", chooser->chosen);
    }
    return chooser->status;
}

Status settings_suit_data(Settings *settings, const char *const *overrides, bool dry) {
    bool is_gpu;
    TRY(find_gpu(settings, dry, &is_gpu));
    Blueprint blueprint;
    Status status = blueprint_open(settings, NULL, &blueprint);
    if (status == STATUS_OK) {
        status = choose_all(&(Chooser){.settings = settings, .overrides = overrides}, &blueprint,
                            is_gpu);
    }
    blueprint_close(&blueprint);
    return status;
}
