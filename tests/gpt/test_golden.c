// The reference and the real model in fp32, against values that PyTorch computed in float64.
// tests/outside/test_{llama_gradients,elman}.py make those models' files, and run this program.
#include "device/device.h"
#include "store/safetensors.h"
#include "support/example_model.h"
#include "support/harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    float *values; // freed by the next read
    int64_t count;
} Golden;

static void read_golden(const Safetensors *file, const char *prefix, const char *name,
                        Golden *golden) {
    char key[96];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    const StoredTensor *tensor;
    ASSERT_OK(safetensors_find(file, key, &tensor));
    free(golden->values);
    *golden = (Golden){new_zeros(tensor->count), tensor->count};
    stored_tensor_read(tensor, 0, tensor->count, golden->values);
}

// A weight is stored as 32 times its value, and a row of tokens holds one more than the length.
static void load_example(const Safetensors *file, const Example *example) {
    Golden golden = {0};
    for (int64_t index = 0; index < example->parameters.count; index++) {
        const Parameter *item = &example->parameters.items[index];
        read_golden(file, "weight.", item->name, &golden);
        ck_assert_int_eq(golden.count, item->rows * item->cols);
        for (int64_t i = 0; i < golden.count; i++) {
            example->weights[item->offset + i] = golden.values[i] / 32;
        }
    }
    read_golden(file, "", "tokens", &golden);
    ck_assert_int_eq(golden.count, example->tokens + example->batch.sequences);
    for (int64_t t = 0; t < example->tokens; t++) {
        const float *token = golden.values + t + t / example->batch.length;
        example->batch.tokens[t] = (int32_t)token[0];
        example->batch.targets[t] = (int32_t)token[1];
    }
    if (example->shape.family == &elman_family) {
        read_golden(file, "", "starts", &golden);
        for (int64_t t = 0; t < example->tokens; t++) {
            example->batch.starts[t] = (int32_t)golden.values[t];
        }
    }
    free(golden.values);
}

// Logits must match to 1e-4, and each gradient, or the rows of it that are stored, to 1e-3.
static void assert_golden(const Safetensors *file, const Example *example, ReferenceOutput output) {
    Golden golden = {0};
    read_golden(file, "", "logits", &golden);
    ck_assert_int_eq(golden.count, example->tokens * example->shape.vocab);
    int64_t wrong_logits = 0;
    for (int64_t i = 0; i < golden.count; i++) {
        wrong_logits += !(fabsf(output.logits[i] - golden.values[i]) < 1e-4);
    }
    ck_assert_int_eq(wrong_logits, 0);
    double loss = 0;
    for (int64_t t = 0; t < example->tokens; t++) {
        loss += output.losses[t] / (double)example->tokens;
    }
    read_golden(file, "", "loss", &golden);
    ck_assert_double_eq_tol(loss, golden.values[0], 1e-4);
    for (int64_t index = 0; index < example->parameters.count; index++) {
        const Parameter *item = &example->parameters.items[index];
        if (item->trained) {
            read_golden(file, "grad.", item->name, &golden);
            const double error =
                relative_distance(output.gradients + item->offset, golden.values, golden.count);
            ck_assert_msg(error < 1e-3, "%s is off by %g", item->name, error);
        }
    }
    free(golden.values);
    example_free_output(&output);
}

// Destroys the example.
static void check_file(const char *name, Example example) {
    const char *path = optional_data(name);
    if (path != NULL) {
        Safetensors *file;
        Backend *backend;
        ModelPlan plan = {0};
        PrecisionChoice fp32 = precision_choice(FORMAT_FP32, FORMAT_FP32);
        ASSERT_OK(safetensors_open(path, &file));
        ASSERT_OK(device_open(&(DeviceChoice){"cpu", .threads = 1}, &backend));
        ASSERT_OK(backend_resolve_precision(backend, &fp32, &plan.precision));
        load_example(file, &example);
        assert_golden(file, &example, example_run_reference(&example));
        assert_golden(file, &example, example_run_model(&example, backend, plan));
        backend_close(backend);
        safetensors_close(file);
    }
    example_destroy(&example);
}

START_TEST(tscale_matches) {
    check_file("tscale_golden.safetensors", example_create("e256h2d4w80", 256, 2, 96));
}
END_TEST

START_TEST(llama_matches) {
    check_file(_i == 0 ? "llama_grouped.safetensors" : "llama_tied.safetensors",
               example_of_shape(example_llama(_i), 2, 96));
}
END_TEST

START_TEST(elman_matches) {
    char name[64];
    snprintf(name, sizeof name, "elman_%s.safetensors", squash_name(_i));
    check_file(name, example_of_shape(example_elman(_i), 2, 96));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, elman_matches, 0, SQUASH_COUNT);
    tcase_add_test(tests, tscale_matches);
    tcase_add_loop_test(tests, llama_matches, 0, EXAMPLE_LLAMAS);
}
