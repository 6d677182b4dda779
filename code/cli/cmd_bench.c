#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "cli/command.h"
#include "train/blueprint.h"
#include "train/profile.h"
#include "train/trainer.h"

#include <inttypes.h>
#include <sys/resource.h>

enum { STEPS, SECONDS, PROFILE };

// The first step touches the memory, and a GPU records its graph.
enum { WARMUP_STEPS = 2, LEAST_STEPS = 3 };

typedef struct {
    Settings settings;
    Blueprint blueprint;
    Backend *backend;
    TrainingPlan plan;
    Trainer *trainer;
    Profile *profile;
    int64_t next_step;
} Bench;

typedef struct {
    int64_t steps;
    double seconds, fastest_step;
} Timing;

static Status fill_random(void *context, int64_t step, const Batch *batch) {
    const TrainingPlan *plan = context;
    const uint64_t key = random_bits(plan->seed, (uint64_t)step);
    const uint64_t vocab = (uint64_t)plan->model.shape.vocab;
    for (int64_t i = 0; i < batch->sequences * batch->length; i++) {
        batch->tokens[i] = (int32_t)(random_bits(key, (uint64_t)i) % vocab);
        batch->targets[i] = (int32_t)(random_bits(key, (uint64_t)i + 1) % vocab);
        batch->weights[i] = 1;
    }
    return STATUS_OK;
}

static Status prepare(Bench *bench, const Invocation *call) {
    Settings *settings = &bench->settings;
    TRY(settings_load(call->operands[0], call->overrides, settings));
    TRY(blueprint_open(settings, NULL, &bench->blueprint));
    const DeviceChoice device = settings_device(settings);
    TRY(device_open(&device, &bench->backend));
    TRY(plan_training(bench->backend, &bench->blueprint.shape, settings, &bench->plan));
    log_model(bench->backend, &bench->plan.model, bench->plan.parameters);
    log_line("batch   %" PRId64 " sequences of %" PRId64 " tokens", settings->train.batch,
             settings->train.length);
    TRY(trainer_create(bench->backend, &bench->plan, (BatchSource){fill_random, &bench->plan},
                       &bench->trainer));
    return blueprint_set_weights(&bench->blueprint, bench->plan.seed, bench->backend,
                                 trainer_lend_model(bench->trainer));
}

// Takes at least so many steps and so many seconds.
static Status time_steps(Bench *bench, int64_t steps, double seconds, Timing *timing) {
    const Settings *settings = &bench->settings;
    *timing = (Timing){.fastest_step = INFINITY};
    do {
        const int64_t step = bench->next_step++;
        const double lr = schedule_rate(&settings->schedule, step, 0);
        const double start = clock_seconds();
        StepOutcome outcome;
        TRY(trainer_step(bench->trainer, step, lr, &outcome));
        const double taken = clock_seconds() - start;
        if (outcome.skipped) {
            return FAILED("a step had no finite gradient and made no update, so its time would "
                          "mislead; try a lower optimizer.lr");
        }
        *timing =
            (Timing){timing->steps + 1, timing->seconds + taken, fmin(timing->fastest_step, taken)};
    } while (timing->steps < steps || timing->seconds < seconds);
    return STATUS_OK;
}

static size_t peak_resident_bytes(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (size_t)usage.ru_maxrss * 1024 : 0;
}

// A weight takes part in three products, each a multiplication and an addition for every token.
static Status report_peak(const Bench *bench, double weights_per_s, Invocation *call) {
    Backend *backend = bench->backend;
    const ModelPlan *plan = &bench->plan.model;
    if (backend->ops->measure_peak == NULL || plan->frozen != NULL) {
        return STATUS_OK;
    }
    const Format matmul = plan->precision.linear.matmul;
    const double peak = backend->ops->measure_peak(backend, matmul);
    const double fraction = 6 * weights_per_s / peak;
    if (!call->json) {
        printf("%.1f%% of the measured %s peak of %.0f Gop/s\n", 100 * fraction,
               arithmetic_name(matmul), peak * 1e-9);
    }
    TRY(result_number(call, "fraction_of_peak", fraction));
    return result_number(call, "peak_ops_per_s", peak);
}

static Status report_speed(const Bench *bench, Timing timing, Invocation *call) {
    const TrainingPlan *plan = &bench->plan;
    const double step_seconds = timing.seconds / (double)timing.steps;
    const double tokens_per_s = (double)(plan->model.sequences * plan->model.length) / step_seconds;
    const double tparams_per_s = (double)plan->matmul_parameters * tokens_per_s * 1e-12;
    const size_t resident = peak_resident_bytes();
    if (!call->json) {
        printf("%.0f tokens/s, %.4g TParams/s\n", tokens_per_s, tparams_per_s);
        printf("%.2f ms a step over %" PRId64 " steps; the fastest took %.2f ms\n",
               1e3 * step_seconds, timing.steps, 1e3 * timing.fastest_step);
        printf("%s on the device; the process held at most %s\n", readable_bytes(plan->bytes).text,
               readable_bytes(resident).text);
    }
    TRY(result_number(call, "tokens_per_s", tokens_per_s));
    TRY(result_number(call, "tparams_per_s", tparams_per_s));
    TRY(report_peak(bench, tparams_per_s * 1e12, call));
    TRY(result_count(call, "steps", timing.steps));
    TRY(result_number(call, "step_seconds", step_seconds));
    TRY(result_number(call, "fastest_step_seconds", timing.fastest_step));
    TRY(result_count(call, "parameters", plan->parameters));
    TRY(result_bytes(call, "memory_bytes", plan->bytes));
    TRY(result_bytes(call, "peak_resident_bytes", resident));
    TRY(result_text(call, "device", bench->backend->description));
    TRY(result_text(call, "matmul", arithmetic_name(plan->model.precision.linear.matmul)));
    return result_text(call, "attention", arithmetic_name(plan->model.precision.attention));
}

// Calls and times are those of one step.
static Status report_kernel(const KernelTime *kernel, Timing timing, const Invocation *call,
                            json_t *list) {
    const int64_t calls = kernel->calls / timing.steps;
    const double seconds = kernel->seconds / (double)timing.steps;
    const double share = kernel->seconds / timing.seconds;
    const double rate = kernel->operations / kernel->seconds;
    if (!call->json) {
        printf("%-32s %6" PRId64 " %9.3f %6.1f%%", kernel->name, calls, 1e3 * seconds, 100 * share);
        printf(rate > 0 ? " %9.1f\n" : "\n", rate * 1e-9);
    }
    json_t *row = json_pack("{s:s, s:I, s:f, s:f, s:o}", "name", kernel->name, "calls",
                            (json_int_t)calls, "seconds", seconds, "share", share, "ops_per_s",
                            rate > 0 ? json_real(rate) : json_null());
    return json_array_append_new(list, row) == 0 ? STATUS_OK : FAILED("out of memory");
}

// The profile has steps of its own, so that it does not slow the ones that give the speed.
static Status profile_steps(Bench *bench, int64_t steps, Invocation *call) {
    Timing timing;
    TRY(profile_attach(bench->backend, &bench->profile));
    TRY(time_steps(bench, steps, 0, &timing));
    if (!call->json) {
        printf("\n%-32s %6s %9s %7s %9s\n", "in one step", "calls", "ms", "share", "Gop/s");
    }
    json_t *list = json_array();
    TRY(result_set(call, "kernels", list));
    int64_t count;
    const KernelTime *kernels = profile_kernels(bench->profile, &count);
    for (int64_t i = 0; i < count; i++) {
        TRY(report_kernel(&kernels[i], timing, call, list));
    }
    return STATUS_OK;
}

static Status measure(Bench *bench, Invocation *call) {
    const FlagValue *steps = &call->flags[STEPS];
    Timing timing;
    TRY(prepare(bench, call));
    TRY(time_steps(bench, WARMUP_STEPS, 0, &timing));
    TRY(time_steps(bench, steps->given ? steps->count : LEAST_STEPS,
                   steps->given ? 0 : call->flags[SECONDS].number, &timing));
    TRY(report_speed(bench, timing, call));
    return call->flags[PROFILE].given ? profile_steps(bench, timing.steps, call) : STATUS_OK;
}

static Status run_command(Invocation *call) {
    Bench bench = {0};
    const Status status = measure(&bench, call);
    profile_detach(bench.profile);
    trainer_destroy(bench.trainer);
    backend_close(bench.backend);
    blueprint_close(&bench.blueprint);
    settings_destroy(&bench.settings);
    return status;
}

const Command bench_command = {
    .name = "bench",
    .summary = "time whole training steps on random tokens",
    .usage = "[CONFIG]",
    .description =
        "Times the steps of `octet train`, optimizer included, and needs no data. The vocabulary\n"
        "is data.vocab_size, or that of data.tokenizer, or 256. TParams/s is the parameters\n"
        "beside the input embedding, times tokens per second, over 1e12.\n"
        "\n"
        "  octet bench model.dims=e512h4d8w256 train.batch=8 train.length=256 --profile\n",
    .most_operands = 1,
    .takes_overrides = true,
    .flags =
        {
            [STEPS] = {.name = "steps",
                       .kind = FLAG_COUNT,
                       .placeholder = "N",
                       .range = {1, 1e6},
                       .help = "time exactly this many steps"},
            [SECONDS] = {.name = "seconds",
                         .kind = FLAG_NUMBER,
                         .placeholder = "S",
                         .fallback = "3",
                         .help = "otherwise, time steps for about this long"},
            [PROFILE] = {.name = "profile", .help = "then split a step by operation"},
        },
    .run = run_command,
};
