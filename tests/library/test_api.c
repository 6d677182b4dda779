#include "octet.h"

#include "base/file.h"
#include "support/harness.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCAB = 256, STEPS = 30 };

#define ASSERT_DONE(call) ck_assert_msg((call) == OCTET_OK, "%s: %s", #call, octet_error())

#define ASSERT_REFUSED(call, words)                                                                \
    do {                                                                                           \
        ck_assert_int_eq((call), OCTET_BAD_INPUT);                                                 \
        ck_assert_msg(strstr(octet_error(), (words)) != NULL, "%s", octet_error());                \
    } while (0)

static const char *const FP32[] = {"precision.matmul=fp32", "precision.attention=fp32",
                                   "run.device=cpu", "run.threads=1", NULL};

typedef struct {
    int64_t stop_at, calls;
    OctetProgress last;
} Watch;

static bool watch_step(void *user, const OctetProgress *progress) {
    Watch *watch = user;
    ck_assert_str_eq(progress->folder, "run");
    watch->calls++;
    watch->last = *progress;
    return progress->step != watch->stop_at;
}

// The model learns one cycle of letters, in which ñ is two tokens.
static OctetStatus train(bool resume, Watch *watch) {
    static const char CONFIG[] = "[model]\ndims = e128h1d2w16\n[data]\ntrain = text.txt\n"
                                 "[train]\nbatch = 2\nlength = 16\nsteps = 30\n"
                                 "[optimizer]\nlr = 0.1\nwarmup = 0\n[run]\ndir = run\n";
    FILE *text = fopen("text.txt", "w");
    ck_assert_ptr_nonnull(text);
    for (int i = 0; i < 200; i++) {
        fputs("abñc", text);
    }
    fclose(text);
    ASSERT_OK(file_write("tiny.cfg", CONFIG, strlen(CONFIG)));
    return octet_train("tiny.cfg", FP32, resume, watch != NULL ? watch_step : NULL, watch);
}

static OctetModel *trained_model(void) {
    OctetModel *model;
    ASSERT_DONE(train(false, NULL));
    ASSERT_DONE(octet_open("run", FP32, &model));
    return model;
}

START_TEST(the_callback_stops_a_run_that_can_then_resume) {
    Watch first = {.stop_at = 7};
    ASSERT_DONE(train(false, &first));
    ck_assert_int_eq(first.calls, 7);
    ck_assert(path_exists("run/step-00000007"));
    ASSERT_REFUSED(train(false, NULL), "resume");

    Watch second = {0};
    ASSERT_DONE(train(true, &second));
    ck_assert_int_eq(second.calls, STEPS - 7);
    ck_assert_int_eq(second.last.step, STEPS);
    ck_assert_int_eq(second.last.steps, STEPS);
    ck_assert_double_lt(second.last.loss, first.last.loss);
    ck_assert_double_finite(second.last.val_loss);

    OctetModel *best;
    ASSERT_DONE(octet_open("run/best", FP32, &best));
    ck_assert_uint_eq(octet_vocab_size(best), VOCAB);
    octet_close(best);
}
END_TEST

typedef struct {
    char text[64];
    int pieces, most_pieces;
} Collected;

static bool collect(void *user, const char *text, size_t size) {
    Collected *collected = user;
    ck_assert(size == 1 || (size == 2 && memcmp(text, "ñ", 2) == 0));
    strncat(collected->text, text, size);
    return ++collected->pieces != collected->most_pieces;
}

START_TEST(generation_streams_whole_characters_until_told_to_stop) {
    OctetModel *model = trained_model();
    Collected all = {0};
    ASSERT_DONE(octet_generate(model, "ca", &(OctetSampling){.most_tokens = 10}, collect, &all));
    ck_assert_str_eq(all.text, "bñcabñca");
    Collected some = {.most_pieces = 2};
    ASSERT_DONE(octet_generate(model, "ca", &(OctetSampling){.most_tokens = 10}, collect, &some));
    ck_assert_str_eq(some.text, "bñ");
    ASSERT_REFUSED(octet_generate(model, "a", &(OctetSampling){.temperature = NAN}, collect, &all),
                   "temperature");
    octet_close(model);
}
END_TEST

START_TEST(tokens_go_both_ways) {
    OctetModel *model = trained_model();
    const int32_t *ids;
    size_t count;
    ASSERT_DONE(octet_tokenize(model, "a\0\xff", 3, &ids, &count));
    ck_assert_uint_eq(count, 3);
    ck_assert(ids[0] == 'a' && ids[1] == 0 && ids[2] == 255);
    size_t size;
    ck_assert_int_eq(octet_token_bytes(model, 'a', &size)[0], 'a');
    ck_assert_uint_eq(size, 1);
    octet_token_bytes(model, VOCAB, &size);
    ck_assert_uint_eq(size, 0);
    ck_assert_uint_eq(octet_vocab_size(model), VOCAB);
    octet_close(model);
}
END_TEST

START_TEST(a_prompt_has_the_start_token) {
    static const char DATA[] =
        "data.train=" OCTET_SOURCE_DIR "/tests/data/samples/version2.tokens.zst";
    static const char *const SETTINGS[] = {
        DATA, "model.dims=e128h1d1w8", "train.steps=1", "train.length=8", "run.dir=run", NULL};
    ASSERT_DONE(octet_train(NULL, SETTINGS, false, NULL, NULL));
    OctetModel *model;
    ASSERT_DONE(octet_open("run", FP32, &model));
    const int32_t *ids;
    size_t count;
    ASSERT_DONE(octet_tokenize_prompt(model, "a", 1, &ids, &count));
    ck_assert(count == 2 && ids[0] == 280 && ids[1] == 'a');
    ASSERT_DONE(octet_tokenize(model, "a", 1, &ids, &count));
    ck_assert(count == 1 && ids[0] == 'a');
    octet_close(model);
}
END_TEST

// Only the order of fp32 sums differs between the two ways.
static void assert_logits_as_if_fresh(OctetModel *model, const int32_t *ids, size_t count) {
    float logits[VOCAB];
    float expected[VOCAB];
    OctetModel *fresh;
    ASSERT_DONE(octet_open("run", FP32, &fresh));
    ASSERT_DONE(octet_logits(fresh, ids, count, expected));
    octet_close(fresh);
    ASSERT_DONE(octet_logits(model, ids, count, logits));
    for (int i = 0; i < VOCAB; i++) {
        ck_assert_float_eq_tol(logits[i], expected[i], 1e-4F);
    }
}

START_TEST(logits_do_not_depend_on_earlier_calls) {
    OctetModel *model = trained_model();
    int32_t ids[40];
    for (int i = 0; i < 40; i++) {
        ids[i] = 'a' + i * i % 5;
    }
    assert_logits_as_if_fresh(model, ids, 3);
    assert_logits_as_if_fresh(model, ids, 4);     // goes on
    assert_logits_as_if_fresh(model, ids, 4);     // the same again
    assert_logits_as_if_fresh(model, ids + 1, 6); // longer, but another text
    Collected text = {0};
    ASSERT_DONE(octet_generate(model, "ca", &(OctetSampling){.most_tokens = 1}, collect, &text));
    assert_logits_as_if_fresh(model, ids + 1, 7);  // goes on, but the cache has been used
    assert_logits_as_if_fresh(model, ids + 1, 39); // outgrows the cache
    octet_close(model);
}
END_TEST

START_TEST(bad_input_is_an_error_with_a_message) {
    OctetModel *model;
    ASSERT_REFUSED(octet_open("nowhere", NULL, &model), "nowhere");
    ck_assert_ptr_null(model);
    ASSERT_REFUSED(octet_train(NULL, (const char *[]){"train.step=1", NULL}, false, NULL, NULL),
                   "train.steps");
    model = trained_model();
    float logits[VOCAB];
    ASSERT_REFUSED(octet_logits(model, (int32_t[]){1, VOCAB}, 2, logits), "id 256");
    ASSERT_REFUSED(octet_logits(model, (int32_t[]){-1}, 1, logits), "id -1");
    ASSERT_REFUSED(octet_logits(model, NULL, 0, logits), "not 0");
    octet_close(model);
}
END_TEST

START_TEST(the_allocator_of_the_hosts_jansson_is_left_alone) {
    OctetModel *model = trained_model();
    json_malloc_t allocate;
    json_free_t release;
    json_get_alloc_funcs(&allocate, &release);
    ck_assert(allocate == malloc && release == free);
    octet_close(model);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, the_allocator_of_the_hosts_jansson_is_left_alone);
    tcase_add_test(tests, the_callback_stops_a_run_that_can_then_resume);
    tcase_add_test(tests, generation_streams_whole_characters_until_told_to_stop);
    tcase_add_test(tests, tokens_go_both_ways);
    tcase_add_test(tests, a_prompt_has_the_start_token);
    tcase_add_test(tests, logits_do_not_depend_on_earlier_calls);
    tcase_add_test(tests, bad_input_is_an_error_with_a_message);
}
