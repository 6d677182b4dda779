#include "base/spool.h"
#include "data/fixtures.h"
#include "data/order.h"

#include <stdio.h>

enum { LENGTH = 16 };

static DataOptions counting(Paths paths, int64_t vocab) {
    DataOptions options = training_on(paths, LENGTH);
    options.vocab_size = vocab;
    options.token_width = 32;
    return options;
}

// Checks that a sequence counts upwards, and gives its first id.
static int32_t start_of(const Batch *batch, int64_t sequence) {
    const int64_t at = sequence * batch->length;
    bool counts = true;
    for (int64_t i = 0; i < batch->length; i++) {
        counts &= batch->tokens[at + i] == batch->tokens[at] + i &&
                  batch->targets[at + i] == batch->tokens[at] + i + 1 &&
                  batch->weights[at + i] == 1 && batch->starts[at + i] == 0;
    }
    ck_assert(counts);
    return batch->tokens[at];
}

START_TEST(each_epoch_predicts_no_token_twice_and_misses_few) {
    enum { TOKENS = 1000, TRAIN = 900, EPOCHS = 8 };
    write_counting("a.bin", 0, TOKENS);
    DataOptions options = counting(PATHS("a.bin"), TOKENS);
    options.val_fraction = 0.1;
    Dataset *dataset = open_dataset(&options);
    const int64_t sequences = dataset_facts(dataset)->epoch_sequences;
    ck_assert_int_ge(sequences * LENGTH, TRAIN - 2 * LENGTH);
    const Batch batch = new_batch(1, LENGTH);
    unsigned offsets = 0;
    for (int64_t epoch = 0; epoch < EPOCHS; epoch++) {
        bool predicted[TRAIN] = {false};
        for (int64_t i = 0; i < sequences; i++) {
            ASSERT_OK(dataset_train_batch(dataset, epoch * sequences + i, 0, &batch));
            offsets |= 1U << start_of(&batch, 0) % LENGTH;
            for (int t = 0; t < LENGTH; t++) {
                ck_assert(batch.targets[t] < TRAIN && !predicted[batch.targets[t]]);
                predicted[batch.targets[t]] = true;
            }
        }
    }
    ck_assert_int_ge(__builtin_popcount(offsets), 3); // the boundaries move between epochs
    free_batch(&batch);
    dataset_close(dataset);
}
END_TEST

START_TEST(a_batch_depends_on_seed_and_step_and_not_on_ranks_or_history) {
    enum { BATCH = 7, STEP = 41 };
    write_counting("a.bin", 0, 2000);
    DataOptions options = counting(PATHS("a.bin"), 2000);
    options.batch = BATCH;
    Dataset *straight = open_dataset(&options);
    const Batch whole = new_batch(BATCH, LENGTH);
    for (int64_t step = 0; step <= STEP; step++) {
        ASSERT_OK(dataset_train_batch(straight, step, 0, &whole));
    }
    for (int64_t ranks = 1; ranks <= 3; ranks++) {
        for (int64_t rank = 0; rank < ranks; rank++) {
            const int64_t first = rank * BATCH / ranks;
            const Batch part = new_batch((rank + 1) * BATCH / ranks - first, LENGTH);
            Dataset *resumed = open_dataset(&options);
            ASSERT_OK(dataset_train_batch(resumed, STEP, first, &part));
            ck_assert_mem_eq(part.tokens, whole.tokens + first * LENGTH,
                             part.sequences * LENGTH * sizeof(int32_t));
            dataset_close(resumed);
            free_batch(&part);
        }
    }
    options.seed++;
    Dataset *reseeded = open_dataset(&options);
    const Batch other = new_batch(BATCH, LENGTH);
    ASSERT_OK(dataset_train_batch(reseeded, STEP, 0, &other));
    ck_assert_mem_ne(other.tokens, whole.tokens, sizeof(int32_t) * BATCH * LENGTH);
    free_batch(&other);
    free_batch(&whole);
    dataset_close(reseeded);
    dataset_close(straight);
}
END_TEST

static const int32_t SMALL_SIZES[] = {LENGTH, LENGTH + 1, 2 * LENGTH - 1, 2 * LENGTH};

START_TEST(samples_run_across_small_files_and_never_past_the_end) {
    const int32_t size = SMALL_SIZES[_i];
    write_counting("a.bin", 0, size);
    write_counting("b.bin", size, 0);
    write_counting("c.bin", size, size);
    int32_t ids[4 * LENGTH];
    for (int32_t i = 0; i < 2 * size; i++) {
        ids[i] = i;
    }
    Tokenizer *bytes = open_tokenizer("bytes");
    write_shards(&(ShardPlan){"shards", bytes, NO_TOKEN, size}, ids, 2L * size);
    const Paths sources[] = {PATHS("*.bin"), PATHS("shards"), PATHS("shards/000000.tokens.zst")};
    const Batch batch = new_batch(40, LENGTH);
    for (int source = 0; source < (size > LENGTH ? 3 : 2); source++) {
        const DataOptions options = counting(sources[source], 256);
        Dataset *dataset = open_dataset(&options);
        ASSERT_OK(dataset_train_batch(dataset, 0, 0, &batch));
        for (int64_t i = 0; i < batch.sequences; i++) {
            ck_assert_int_lt(start_of(&batch, i) + LENGTH, dataset_facts(dataset)->train_tokens);
        }
        dataset_close(dataset);
    }
    free_batch(&batch);
    tokenizer_destroy(bytes);
}
END_TEST

START_TEST(validation_predicts_every_token_but_the_first_once) {
    const int32_t tokens = SMALL_SIZES[_i];
    write_counting("a.bin", 0, 100);
    write_counting("b.bin", 100, tokens);
    DataOptions options = counting(PATHS("a.bin"), 200);
    options.val = PATHS("b.bin");
    Dataset *dataset = open_dataset(&options);
    ck_assert_int_eq(dataset_facts(dataset)->train_tokens, 100);
    ck_assert_int_eq(dataset_facts(dataset)->val_windows, tokens <= LENGTH + 1 ? 1 : 2);
    const Batch batch = new_batch(3, LENGTH);
    ASSERT_OK(dataset_val_batch(dataset, 0, &batch));
    for (int32_t i = 0; i < 3 * LENGTH; i++) {
        ck_assert(batch.weights[i] == (i < tokens - 1));
        ck_assert_int_eq(batch.targets[i], i < tokens - 1 ? 101 + i : 0);
    }
    free_batch(&batch);
    dataset_close(dataset);
}
END_TEST

START_TEST(the_end_is_held_out_and_left_out_of_the_counts) {
    write_text("a.txt", "aaaaaaaaaaaaaaaaaaaabbbbbbbbbbbbbbbbbbcd");
    DataOptions options = training_on(PATHS("a.txt"), 4);
    options.val_fraction = -1;
    assert_val_tokens(&options, (int32_t[]){'c', 'd'}, 2);
    options.val_fraction = 0.1;
    Dataset *dataset = open_dataset(&options);
    const int64_t *counts = dataset_facts(dataset)->token_counts;
    ck_assert(counts['a'] == 20 && counts['b'] == 16 && counts['c'] == 0);
    int64_t bytes;
    ASSERT_OK(dataset_val_bytes(dataset, &bytes));
    ck_assert_int_eq(bytes, 3);
    dataset_close(dataset);
}
END_TEST

START_TEST(too_little_data_is_told_exactly_what_it_needs) {
    static const struct {
        double fraction;
        int32_t needed;
    } cases[] = {{0, 129}, {0.1, 144}, {0.5, 258}, {-1, 135}};
    DataOptions options = counting(PATHS("a.bin"), 1000);
    options.length = 128;
    options.val_fraction = cases[_i].fraction;
    char words[32];
    snprintf(words, sizeof words, "needs %d", cases[_i].needed);
    write_counting("a.bin", 0, 10);
    assert_refused(&options, "a.bin has 10 tokens");
    assert_refused(&options, words);
    write_counting("a.bin", 0, cases[_i].needed - 1);
    assert_refused(&options, words);
    write_counting("a.bin", 0, cases[_i].needed);
    dataset_close(open_dataset(&options));
}
END_TEST

START_TEST(bad_options_are_named) {
    write_counting("a.bin", 0, 100);
    const DataOptions good = counting(PATHS("a.bin"), 100);
    DataOptions options = good;
    options.val_fraction = 1;
    assert_refused(&options, "data.val_fraction must be");
    options.val_fraction = 0.001;
    assert_refused(&options, "data.val_fraction holds out 1 of 100");
    options = good;
    options.token_width = 24;
    assert_refused(&options, "data.token_width");
    options = good;
    options.document_token = 100;
    assert_refused(&options, "data.document_token");
    options = good;
    options.vocab_size = 0;
    assert_refused(&options, "set data.tokenizer or data.vocab_size");
    options = good;
    options.train = PATHS("missing.txt");
    assert_refused(&options, "cannot read missing.txt");
    write_text("b.txt", "text");
    options.train = PATHS("a.bin", "b.txt");
    assert_refused(&options, "b.txt is text");
}
END_TEST

START_TEST(a_document_starts_at_its_separator) {
    write_text("a.jsonl", "{\"text\": \"ab\"}\n{\"text\": \"c\"}\n{\"text\": \"defg\"}\n");
    DataOptions options = scoring(PATHS("a.jsonl"), 4);
    options.document_token = '|';
    assert_val_tokens(&options, (int32_t[]){'a', 'b', '|', 'c', '|', 'd', 'e', 'f', 'g'}, 9);
    const int32_t starts[2][8] = {{0}, {0, 0, 2, 2, 0, 0, 0, 0}};
    const Batch batch = new_batch(2, 4);
    for (int masked = 0; masked < 2; masked++) {
        options.mask_documents = masked;
        Dataset *dataset = open_dataset(&options);
        ASSERT_OK(dataset_val_batch(dataset, 0, &batch));
        ck_assert_mem_eq(batch.starts, starts[masked], sizeof starts[masked]);
        dataset_close(dataset);
    }
    free_batch(&batch);
}
END_TEST

static void write_examples(void) {
    write_text("a.jsonl", "{\"prompt\": \"ab\", \"completion\": \"C\"}\n"
                          "{\"prompt\": \"d\", \"completion\": \"EF\"}\n"
                          "{\"prompt\": \"g\", \"completion\": \"H\"}\n"
                          "{\"prompt\": \"far too long\", \"completion\": \"X\"}\n"
                          "{\"prompt\": \"ijkl\", \"completion\": \"MNOP\"}\n");
}

// With bytes, an answer ends in the byte 4.
START_TEST(examples_are_packed_whole_and_only_their_answers_count) {
    write_examples();
    const DataOptions options = scoring(PATHS("a.jsonl"), 7);
    Dataset *dataset = open_dataset(&options);
    ck_assert_int_eq(dataset_facts(dataset)->val_windows, 3);
    const Batch batch = new_batch(4, 7);
    ASSERT_OK(dataset_val_batch(dataset, 0, &batch));
    const char targets[4 * 7] = "bC\4dEF\4H\4\0\0\0\0\0jklMNOP";
    for (int i = 0; i < COUNT_OF(targets); i++) {
        ck_assert_int_eq(batch.targets[i], targets[i]);
        ck_assert(batch.weights[i] ==
                  (targets[i] == 4 || (targets[i] >= 'A' && targets[i] <= 'Z')));
        ck_assert_int_eq(batch.starts[i], i >= 4 && i < 7 ? 4 : 0);
    }
    int64_t bytes;
    ASSERT_OK(dataset_val_bytes(dataset, &bytes));
    ck_assert_int_eq(bytes, strlen("CEFHMNOP"));
    free_batch(&batch);
    dataset_close(dataset);
}
END_TEST

START_TEST(each_epoch_takes_every_example_that_is_not_held_out) {
    write_examples();
    DataOptions options = training_on(PATHS("a.jsonl"), 7);
    options.val_fraction = 0.25;
    options.batch = 2;
    Dataset *dataset = open_dataset(&options);
    ck_assert_int_eq(dataset_facts(dataset)->val_tokens, strlen("ijklMNOP"));
    const Batch batch = new_batch(2, 7);
    int in_order = 0;
    for (int64_t step = 0; step < 20; step++) {
        ASSERT_OK(dataset_train_batch(dataset, step, 0, &batch));
        ck_assert_int_eq(batch.tokens[0] + batch.tokens[7], 'a' + 'g');
        in_order += batch.tokens[0] == 'a';
    }
    ck_assert(in_order > 0 && in_order < 20);
    free_batch(&batch);
    dataset_close(dataset);

    options.val_fraction = 0.9;
    assert_refused(&options, "leaves none of the 4 example(s)");
    write_text("b.txt", "text");
    options.train = PATHS("a.jsonl", "b.txt");
    assert_refused(&options, "b.txt is text, which cannot be mixed");
    write_text("a.jsonl", "{\"prompt\": \"far too long\", \"completion\": \"X\"}");
    options.train = PATHS("a.jsonl");
    assert_refused(&options, "no example in a.jsonl has an answer within its first 8 tokens");
}
END_TEST

static uint64_t fingerprint_of(const char *path) {
    const DataOptions options = training_on(PATHS(path), 4);
    Dataset *dataset = open_dataset(&options);
    const uint64_t fingerprint = dataset_facts(dataset)->fingerprint;
    dataset_close(dataset);
    return fingerprint;
}

START_TEST(the_fingerprint_follows_the_tokens_and_not_the_path) {
    // More than the survey reads, which passes over block 255 of these 257.
    const size_t size = _i == 0 ? 100 : (size_t)257 * BLOCK_TOKENS;
    char *text;
    ASSERT_OK(ALLOCATE(&text, size + 1));
    memset(text, 'a', size);
    write_text("a.txt", text);
    write_text("moved.txt", text);
    text[_i == 0 ? 50 : 255 * BLOCK_TOKENS] = 'b';
    write_text("changed.txt", text);
    ck_assert_uint_eq(fingerprint_of("a.txt"), fingerprint_of("moved.txt"));
    ck_assert_uint_ne(fingerprint_of("a.txt"), fingerprint_of("changed.txt"));
    free(text);
}
END_TEST

START_TEST(a_spool_reads_back_across_its_file_and_its_memory) {
    enum { PIECE = SPOOL_MEMORY_BYTES / 2 };
    setenv("TMPDIR", ".", 1);
    Spool spool = {0};
    char *piece;
    ASSERT_OK(ALLOCATE(&piece, PIECE));
    for (int i = 0; i < 3; i++) {
        memset(piece, 'a' + i, PIECE);
        ASSERT_OK(spool_append(&spool, (Text){piece, PIECE}));
    }
    ck_assert_int_eq(spool.file_bytes, SPOOL_MEMORY_BYTES);
    char bytes[4];
    ASSERT_OK(spool_read(&spool, PIECE - 1, sizeof bytes, bytes));
    ck_assert_mem_eq(bytes, "abbb", sizeof bytes);
    ASSERT_OK(spool_read(&spool, 2L * PIECE - 2, sizeof bytes, bytes));
    ck_assert_mem_eq(bytes, "bbcc", sizeof bytes);
    ASSERT_OK(spool_read(&spool, 3L * PIECE - 4, sizeof bytes, bytes));
    ck_assert_mem_eq(bytes, "cccc", sizeof bytes);
    const DataOptions here = training_on(PATHS("."), 4);
    assert_refused(&here, "holds no files");
    spool_free(&spool);
    free(piece);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, each_epoch_predicts_no_token_twice_and_misses_few);
    tcase_add_test(tests, a_batch_depends_on_seed_and_step_and_not_on_ranks_or_history);
    tcase_add_loop_test(tests, samples_run_across_small_files_and_never_past_the_end, 0,
                        COUNT_OF(SMALL_SIZES));
    tcase_add_loop_test(tests, validation_predicts_every_token_but_the_first_once, 0,
                        COUNT_OF(SMALL_SIZES));
    tcase_add_test(tests, the_end_is_held_out_and_left_out_of_the_counts);
    tcase_add_loop_test(tests, too_little_data_is_told_exactly_what_it_needs, 0, 4);
    tcase_add_test(tests, bad_options_are_named);
    tcase_add_test(tests, a_document_starts_at_its_separator);
    tcase_add_test(tests, examples_are_packed_whole_and_only_their_answers_count);
    tcase_add_test(tests, each_epoch_takes_every_example_that_is_not_held_out);
    tcase_add_loop_test(tests, the_fingerprint_follows_the_tokens_and_not_the_path, 0, 2);
    tcase_add_test(tests, a_spool_reads_back_across_its_file_and_its_memory);
}
