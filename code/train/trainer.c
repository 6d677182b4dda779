#include "train/trainer.h"

#include "base/memory.h"
#include "base/random.h"
#include "infer/host_batch.h"
#include "selftest/selftest.h"

enum { NO_STEP = -1 };

struct Trainer {
    Backend *backend;
    TrainingPlan plan;
    BatchSource source;
    Model *model;
    Optimizer *optimizer;
    HostBatch batches[2]; // of even and odd steps, since one is fetched while the other runs
    float *channel_mask;
    int64_t staged; // the step whose batch is on the device, or NO_STEP
};

static Status allocate(Trainer *trainer) {
    Backend *backend = trainer->backend;
    const ModelPlan *plan = &trainer->plan.model;
    TRY(plan_check_fit(backend, &trainer->plan));
    if (backend->is_gpu) {
        const AttentionShape attention = model_widest_attention(plan);
        TRY(selftest_before_training(backend, &plan->precision, &attention));
    }
    TRY(host_batch_create(plan->sequences, plan->length, &trainer->batches[0]));
    TRY(host_batch_create(plan->sequences, plan->length, &trainer->batches[1]));
    TRY(ALLOCATE(&trainer->channel_mask, plan->shape.width));
    TRY(model_create(backend, plan, &trainer->model));
    const OptimizerTarget target = {
        .parameters = model_parameters(trainer->model),
        .weights = model_weights(trainer->model),
        .gradients = model_gradients(trainer->model),
        .step = model_step_input(trainer->model),
    };
    return optimizer_create(backend, &trainer->plan.optimizer, &target, &trainer->optimizer);
}

Status trainer_create(Backend *backend, const TrainingPlan *plan, BatchSource source,
                      Trainer **trainer) {
    TRY(ALLOCATE(trainer, 1));
    **trainer = (Trainer){.backend = backend, .plan = *plan, .source = source, .staged = NO_STEP};
    const Status status = allocate(*trainer);
    if (status != STATUS_OK) {
        trainer_destroy(*trainer);
        *trainer = NULL;
    }
    return status;
}

void trainer_destroy(Trainer *trainer) {
    if (trainer != NULL) {
        optimizer_destroy(trainer->optimizer);
        model_destroy(trainer->model);
        host_batch_destroy(&trainer->batches[0]);
        host_batch_destroy(&trainer->batches[1]);
        free(trainer->channel_mask);
        free(trainer);
    }
}

static Status stage(Trainer *trainer, int64_t step) {
    const Dropout *dropout = &trainer->plan.dropout;
    const ModelShape *shape = &trainer->plan.model.shape;
    const Batch *batch = &trainer->batches[step % 2].batch;
    TRY(trainer->source.fill(trainer->source.context, step, batch));
    if (dropout->token_drop > 0) {
        dropout_tokens(dropout, step, 0, (int32_t)shape->vocab, batch);
    }
    model_set_batch(trainer->model, batch, 0);
    if (dropout->channel_drop > 0) {
        dropout_channels(dropout, step, shape->width, trainer->channel_mask);
        model_set_channel_mask(trainer->model, trainer->channel_mask);
    }
    trainer->staged = step;
    return STATUS_OK;
}

static void enqueue_step(void *context) {
    Trainer *trainer = context;
    model_backward(trainer->model);
    optimizer_enqueue(trainer->optimizer);
    model_pack_weights(trainer->model);
}

Status trainer_step(Trainer *trainer, int64_t step, double lr, StepOutcome *outcome) {
    Backend *backend = trainer->backend;
    HostBatch *host = &trainer->batches[step % 2];
    if (trainer->staged != step) {
        TRY(stage(trainer, step));
    }
    const double weight = host_batch_weight(host);
    const double mean_factor = weight > 0 ? 1 / weight : 0;
    const StepInput input = {
        .dither_key = random_bits(random_bits(trainer->plan.seed, RANDOM_DITHER), (uint64_t)step),
        .gradient_scale = (float)(mean_factor / LOSS_SCALE),
        .rates = optimizer_rates(trainer->optimizer, lr),
    };
    backend->ops->upload(backend, model_step_input(trainer->model), &input, sizeof input);
    backend->ops->repeat(backend, enqueue_step, trainer);

    // A batch that cannot be fetched is the next step's failure, if there is a next step.
    (void)stage(trainer, step + 1);

    float norm;
    TRY(model_read_losses(trainer->model, host->losses));
    TRY(optimizer_finish(trainer->optimizer, &norm));
    *outcome = (StepOutcome){.loss = host_batch_loss(host) * mean_factor,
                             .gradient_norm = norm,
                             .skipped = !is_finite(norm)};
    return STATUS_OK;
}

Model *trainer_lend_model(Trainer *trainer) {
    trainer->staged = NO_STEP;
    return trainer->model;
}

Optimizer *trainer_optimizer(const Trainer *trainer) {
    return trainer->optimizer;
}
