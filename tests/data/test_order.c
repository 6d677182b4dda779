#include "data/fixtures.h"
#include "data/order.h"

static const int64_t POOL_TOKENS = (int64_t)POOL_BLOCKS * BLOCK_TOKENS;

static int64_t first_token(const Order *order, int64_t position) {
    const SamplePlace place = order_sample(order, position);
    const TokenRange block = order_block(order, place.pool, place.block);
    const bool fits = place.block < order_pool_blocks(order, place.pool) &&
                      order_pool_blocks(order, place.pool) <= order_most_pool_blocks(order) &&
                      place.offset + order->length < block.count && block.first >= 0 &&
                      block.first + block.count <= order->tokens;
    if (!fits) {
        ck_abort_msg("sample %lld lies outside its block or the data", (long long)position);
    }
    return block.first + place.offset;
}

static const struct {
    int64_t tokens, length;
} SIZES[] = {{2, 1},          {129, 128},      {256, 128},       {100000, 63},     {8388608, 1024},
             {8389632, 1024}, {8422400, 1024}, {30000001, 1000}, {60000000, 50000}};

START_TEST(an_epoch_takes_every_sample_once) {
    const Order order = order_plan(SIZES[_i].tokens, SIZES[_i].length, 5);
    ck_assert_int_lt(order.tokens - order.samples * order.length, 2 * order.length);
    for (int64_t epoch = 0; epoch < 3; epoch++) {
        int64_t offset = order.tokens;
        for (int64_t i = 0; i < order.samples; i++) {
            offset = min_i64(offset, first_token(&order, epoch * order.samples + i));
        }
        bool *seen;
        ASSERT_OK(ALLOCATE(&seen, order.samples));
        int64_t distinct = 0;
        for (int64_t i = 0; i < order.samples; i++) {
            const int64_t first = first_token(&order, epoch * order.samples + i) - offset;
            distinct += first % order.length == 0 && !seen[first / order.length];
            seen[first / order.length] = true;
        }
        ck_assert_int_eq(distinct, order.samples);
        free(seen);
    }
}
END_TEST

// Equal topics lie one after another in 100 billion tokens. Two samples of a batch share a topic
// with a chance of 1/20 in a perfect shuffle, and a pool adds 1/256 for being in the same block.
// A loader that kept to one file at a time would give 1.
START_TEST(batches_mix_topics_all_through_a_huge_sorted_corpus) {
    enum { TOPICS = 20, BATCH = 512, STEPS = 40 };
    const int64_t tokens = 100000000000;
    const Order order = order_plan(tokens, 1024, 1);
    for (int64_t step = 0; step < STEPS; step++) {
        const int64_t position = step * (order.samples - BATCH) / (STEPS - 1);
        int64_t samples[TOPICS] = {0};
        int64_t sharing = 0;
        for (int64_t i = 0; i < BATCH; i++) {
            sharing += samples[first_token(&order, position + i) / (tokens / TOPICS)]++;
        }
        ck_assert_double_lt((double)sharing / (BATCH * (BATCH - 1) / 2.0), 1.3 / TOPICS);
    }
}
END_TEST

// Runs resume from a step number alone, so these may never change.
START_TEST(the_order_is_frozen) {
    const Order order = order_plan(100000000000, 1024, 1);
    ck_assert_int_eq(first_token(&order, 0), 9402506795);
    ck_assert_int_eq(first_token(&order, 200000000), 11256577357);
}
END_TEST

// Each shard holds one byte value, and there are more tokens than one pool takes.
START_TEST(the_loader_mixes_sorted_shards_and_resumes_in_any_pool) {
    enum { TOPICS = 8, LENGTH = 1024, BATCH = 128 };
    const int64_t tokens = POOL_TOKENS + POOL_TOKENS / 8;
    int32_t *ids;
    ASSERT_OK(ALLOCATE(&ids, tokens));
    for (int64_t i = 0; i < tokens; i++) {
        ids[i] = (int32_t)(i / (tokens / TOPICS));
    }
    Tokenizer *bytes = open_tokenizer("bytes");
    write_shards(&(ShardPlan){"shards", bytes, NO_TOKEN, tokens / TOPICS}, ids, tokens);
    DataOptions options = training_on(PATHS("shards"), LENGTH);
    options.batch = BATCH;
    Dataset *dataset = open_dataset(&options);
    const Order order = order_plan(tokens, LENGTH, options.seed);
    ck_assert_int_eq(order.pools, 2);

    const Batch batch = new_batch(BATCH, LENGTH);
    const int64_t steps[] = {0, 1, 35, 36, 71, 72, 1000000000, 3};
    for (int64_t i = 0; i < COUNT_OF(steps); i++) {
        ASSERT_OK(dataset_train_batch(dataset, steps[i], 0, &batch));
        unsigned topics = 0;
        for (int64_t row = 0; row < BATCH; row++) {
            const int64_t first = first_token(&order, steps[i] * BATCH + row);
            ck_assert_mem_eq(&batch.targets[row * LENGTH], &ids[first + 1], LENGTH * sizeof *ids);
            topics |= 1U << batch.tokens[row * LENGTH];
        }
        ck_assert_int_eq(__builtin_popcount(topics), TOPICS);
    }

    ASSERT_OK(path_remove("shards/000003.tokens.zst"));
    ASSERT_ERROR(dataset_train_batch(dataset, 500, 0, &batch), STATUS_BAD_INPUT, "000003.tokens");
    free_batch(&batch);
    dataset_close(dataset);
    tokenizer_destroy(bytes);
    free(ids);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, an_epoch_takes_every_sample_once, 0, COUNT_OF(SIZES));
    tcase_add_test(tests, batches_mix_topics_all_through_a_huge_sorted_corpus);
    tcase_add_test(tests, the_order_is_frozen);
    tcase_add_test(tests, the_loader_mixes_sorted_shards_and_resumes_in_any_pool);
}
