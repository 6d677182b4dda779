// The reference and the real model in fp32, against values that PyTorch computed in float64.
// tests/outside/test_{tscale,llama_gradients,elman,families}.py make the files, and run this
// program with OCTET_TEST_FAMILY naming one family. A sample of tscale's values is kept beside this
// file.
#include "device/device.h"
#include "load/saved_model.h"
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
    ASSERT_OK(stored_tensor_read(tensor, 0, tensor->count, golden->values));
}

// A weight is stored as 32 times its values, which repeat if they are too few. A row of tokens
// holds one more than the length.
static void load_example(const Safetensors *file, const Example *example) {
    Golden golden = {0};
    for (int64_t index = 0; index < example->parameters.count; index++) {
        const Parameter *item = &example->parameters.items[index];
        read_golden(file, "weight.", item->name, &golden);
        ck_assert_int_le(golden.count, item->rows * item->cols);
        for (int64_t i = 0; i < item->rows * item->cols; i++) {
            example->weights[item->offset + i] = golden.values[i % golden.count] / 32;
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

// Logits must match to 1e-4, and each gradient to 1e-3. A file may hold only the last logits, and
// the start of each gradient.
static void assert_golden(const Safetensors *file, const Example *example, ReferenceOutput output) {
    Golden golden = {0};
    read_golden(file, "", "logits", &golden);
    const int64_t first = example->tokens * example->shape.vocab - golden.count;
    ck_assert(first >= 0 && golden.count >= example->shape.vocab);
    int64_t wrong_logits = 0;
    for (int64_t i = 0; i < golden.count; i++) {
        wrong_logits += !(fabsf(output.logits[first + i] - golden.values[i]) < 1e-4);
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
static void check_file(const char *path, Example example) {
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
    example_destroy(&example);
}

static const char *const TSCALE_FILES[] = {"tscale_golden.safetensors"};
static const char *const LLAMA_FILES[EXAMPLE_LLAMAS] = {"llama_grouped.safetensors",
                                                        "llama_tied.safetensors"};
static const char *const ELMAN_FILES[SQUASH_COUNT] = {
    "elman_tanh.safetensors", "elman_pade.safetensors", "elman_softsign.safetensors",
    "elman_hardtanh.safetensors"};

START_TEST(tscale_matches_the_sample) {
    check_file(OCTET_SOURCE_DIR "/tests/gpt/tscale_sample.safetensors",
               example_create("e256h2d4w80", 256, 2, 96));
}
END_TEST

START_TEST(tscale_matches) {
    check_file(optional_data(TSCALE_FILES[_i]), example_create("e256h2d4w80", 256, 2, 96));
}
END_TEST

START_TEST(llama_matches) {
    check_file(optional_data(LLAMA_FILES[_i]), example_of_shape(example_llama(_i), 2, 96));
}
END_TEST

START_TEST(elman_matches) {
    check_file(optional_data(ELMAN_FILES[_i]), example_of_shape(example_elman(_i), 2, 96));
}
END_TEST

START_TEST(a_folders_model_matches) {
    SavedModel saved;
    ASSERT_OK(saved_model_open(optional_data("model"), NULL, &saved));
    check_file(optional_data("model.safetensors"), example_of_shape(saved.shape, 2, 96));
    saved_model_close(&saved);
}
END_TEST

static bool is_asked_for(const char *family) {
    const char *only = getenv("OCTET_TEST_FAMILY");
    return only == NULL || strcmp(only, family) == 0;
}

static void add_files(TCase *tests, const TTest *test, const char *const *files, int count) {
    for (int index = 0; index < count; index++) {
        if (has_data_or_skips(files[index])) {
            tcase_add_loop_test(tests, test, index, index + 1);
        }
    }
}

void add_tests(TCase *tests) {
    if (is_asked_for("tscale")) {
        tcase_add_test(tests, tscale_matches_the_sample);
        add_files(tests, tscale_matches, TSCALE_FILES, 1);
    }
    if (is_asked_for("llama")) {
        add_files(tests, llama_matches, LLAMA_FILES, EXAMPLE_LLAMAS);
    }
    if (is_asked_for("folder")) {
        add_files(tests, a_folders_model_matches, (const char *[]){"model.safetensors"}, 1);
    }
    if (is_asked_for("elman")) {
        add_files(tests, elman_matches, ELMAN_FILES, SQUASH_COUNT);
    }
}
