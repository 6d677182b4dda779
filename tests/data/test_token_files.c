#include "data/files/shard.h"
#include "data/fixtures.h"

#include <stdio.h>
#include <unistd.h>

#define SHARD "shards/000000.tokens.zst"

static const int32_t WIDE_IDS[] = {0, 255, 256, 65535, 65536, 65537, 1};

static Buffer read_file(const char *path) {
    MappedFile file;
    Buffer bytes = {0};
    ASSERT_OK(file_map(path, &file));
    ASSERT_OK(buffer_append(&bytes, (Text){file.bytes, file.size}));
    file_unmap(&file);
    return bytes;
}

// Without the sync of file_write, which a test that writes a thousand files cannot afford.
static void scribble(const char *path, const void *bytes, size_t size) {
    unlink(path);
    FILE *file = fopen(path, "wb");
    ck_assert(file != NULL && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

static void write_llmc(const char *path, int32_t magic, int32_t version, int token_bytes,
                       const int32_t *ids, int32_t count) {
    const int32_t header[256] = {magic, version, count};
    Buffer bytes = {0};
    ASSERT_OK(buffer_append(&bytes, (Text){(const char *)header, sizeof header}));
    ASSERT_OK(tokens_pack(ids, count, token_bytes, &bytes));
    scribble(path, bytes.bytes, bytes.size);
    free(bytes.bytes);
}

static void assert_vocabulary(const DataOptions *options, int64_t vocab, int32_t document_token) {
    Dataset *dataset = open_dataset(options);
    ck_assert_int_eq(dataset_facts(dataset)->vocab, vocab);
    ck_assert_int_eq(dataset_facts(dataset)->document_token, document_token);
    dataset_close(dataset);
}

START_TEST(llmc_files_bring_their_vocabulary) {
    const int32_t narrow[] = {50256, 0, 40000, 50256};
    write_llmc("gpt2.bin", 20240520, 1, 2, narrow, COUNT_OF(narrow));
    DataOptions options = scoring(PATHS("gpt2.bin"), 2);
    assert_val_tokens(&options, narrow, COUNT_OF(narrow));
    assert_vocabulary(&options, 50257, 50256);
    options.vocab_size = 50304;
    assert_vocabulary(&options, 50304, 50256);
    options.vocab_size = 60000;
    assert_vocabulary(&options, 60000, NO_TOKEN);

    write_llmc("named.otherwise", 20240801, 7, 4, WIDE_IDS, COUNT_OF(WIDE_IDS));
    options = scoring(PATHS("named.otherwise"), 2);
    assert_val_tokens(&options, WIDE_IDS, COUNT_OF(WIDE_IDS));
    assert_vocabulary(&options, 128256, 128000);
}
END_TEST

START_TEST(damaged_llmc_files_are_refused) {
    DataOptions options = scoring(PATHS("a.bin"), 2);
    write_llmc("a.bin", 20240520, 2, 2, WIDE_IDS, 3);
    assert_refused(&options, "a.bin is an llm.c file of version 2");
    write_llmc("a.bin", 20240801, 7, 4, WIDE_IDS, COUNT_OF(WIDE_IDS));
    options.vocab_size = 65536;
    assert_refused(&options, "a.bin: the id 65536 at token offset 4 (byte 1040)");
    ck_assert(truncate("a.bin", 1028) == 0);
    assert_refused(&options, "a.bin is truncated: it ends at byte 1028");
    ck_assert(truncate("a.bin", 100) == 0);
    assert_refused(&options, "a.bin is truncated: it ends at byte 100");
}
END_TEST

START_TEST(headerless_files_have_the_width_that_the_vocabulary_needs) {
    DataOptions options = scoring(PATHS("a.bin"), 2);
    scribble("a.bin", (uint16_t[]){0, 255, 256, 65535}, 8);
    options.vocab_size = 65536;
    assert_val_tokens(&options, WIDE_IDS, 4);
    scribble("a.bin", WIDE_IDS, sizeof WIDE_IDS);
    options.vocab_size = 65538;
    assert_val_tokens(&options, WIDE_IDS, COUNT_OF(WIDE_IDS));
    scribble("a.bin", (int32_t[]){1, -1}, 8);
    assert_refused(&options, "the id 4294967295 at token offset 1 (byte 4)");
    scribble("a.bin", WIDE_IDS, sizeof WIDE_IDS - 1);
    assert_refused(&options, "not a whole number of 32-bit tokens");

    write_counting("a.bin", 0, 100);
    options.vocab_size = 100;
    assert_refused(&options, "a.bin seems to hold 32-bit tokens");
}
END_TEST

START_TEST(a_tokenizer_may_accompany_a_headerless_file) {
    scribble("a.bin", (uint16_t[]){279, 1, 2}, 6);
    Tokenizer *tokenizer = open_tokenizer(SAMPLES);
    DataOptions options = scoring(PATHS("a.bin"), 2);
    options.tokenizer = tokenizer;
    assert_vocabulary(&options, 280, 279);
    options.vocab_size = 320;
    assert_vocabulary(&options, 320, 279);
    options.vocab_size = 279;
    assert_refused(&options, "data.vocab_size is 279");
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(a_folder_of_token_files_is_read_without_its_other_files) {
    ASSERT_OK(folder_make("prepared"));
    write_text("prepared/input.txt", "the source text");
    scribble("prepared/train.bin", (uint16_t[]){0, 255, 256}, 6);
    DataOptions options = scoring(PATHS("prepared"), 2);
    options.vocab_size = 300;
    assert_val_tokens(&options, WIDE_IDS, 3);
}
END_TEST

START_TEST(shards_keep_ids_beyond_16_bits) {
    const char *json = "{\"pre_tokenizer\": {\"type\": \"ByteLevel\"},"
                       " \"model\": {\"vocab\": {\"a\": 0, \"b\": 65537}, \"merges\": []}}";
    Tokenizer *tokenizer;
    ASSERT_OK(tokenizer_parse((TokenizerFiles){.json = text_of(json)}, "wide", &tokenizer));
    write_shards(&(ShardPlan){"shards", tokenizer, NO_TOKEN, 3}, WIDE_IDS, COUNT_OF(WIDE_IDS));
    const DataOptions options = scoring(PATHS("shards"), 2);
    assert_val_tokens(&options, WIDE_IDS, COUNT_OF(WIDE_IDS));
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(shards_read_back_across_frames_and_files) {
    const int64_t count = 2 * SHARD_FRAME_TOKENS + _i - 1;
    int32_t *ids;
    ASSERT_OK(ALLOCATE(&ids, 2 * count));
    for (int64_t i = 0; i < 2 * count; i++) {
        ids[i] = (int32_t)(i % 277);
    }
    Tokenizer *tokenizer = open_tokenizer(SAMPLES);
    write_shards(&(ShardPlan){"shards", tokenizer, 279, count}, ids, 2 * count);
    const DataOptions options = scoring(PATHS("shards"), 1000);
    assert_val_tokens(&options, ids, 2 * count);
    assert_vocabulary(&options, 280, 279);
    tokenizer_destroy(tokenizer);
    free(ids);
}
END_TEST

// The sample was written by the first release, and is never to be written again.
START_TEST(a_version_1_shard_equals_its_text) {
    Tokenizer *tokenizer = open_tokenizer(SAMPLES);
    DataOptions from_text = scoring(PATHS(SAMPLES "/documents.jsonl"), 256);
    from_text.tokenizer = tokenizer;
    Dataset *dataset = open_dataset(&from_text);
    const Batch batch = new_batch(1, 256);
    const int64_t count = dataset_facts(dataset)->val_tokens;
    ASSERT_OK(dataset_val_batch(dataset, 0, &batch));
    batch.tokens[count - 1] = batch.targets[count - 2];

    DataOptions from_shard = scoring(PATHS(SAMPLES "/version1.tokens.zst"), 256);
    assert_val_tokens(&from_shard, batch.tokens, count);
    from_shard.tokenizer = tokenizer;
    Dataset *shard = open_dataset(&from_shard);
    ck_assert_uint_eq(dataset_facts(shard)->fingerprint, dataset_facts(dataset)->fingerprint);
    ck_assert_uint_eq(dataset_facts(shard)->fingerprint,
                      9200938408088462493U); // stored in checkpoints
    dataset_close(shard);
    free_batch(&batch);
    dataset_close(dataset);
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(every_changed_or_missing_byte_of_a_shard_is_noticed) {
    Tokenizer *bytes = open_tokenizer("bytes");
    int32_t ids[100];
    for (int32_t i = 0; i < COUNT_OF(ids); i++) {
        ids[i] = i * i % 251;
    }
    write_shards(&(ShardPlan){"shards", bytes, NO_TOKEN, 1000}, ids, COUNT_OF(ids));
    Buffer shard = read_file(SHARD);
    DataOptions options = scoring(PATHS("shards"), 2);
    options.tokenizer = bytes;
    const size_t index = shard.size - sizeof(ShardBlock);
    for (size_t place = 0; place < shard.size; place++) {
        scribble(SHARD, shard.bytes, place);
        assert_refused(&options, SHARD " is truncated");
        shard.bytes[place] ^= 0x10;
        scribble(SHARD, shard.bytes, shard.size);
        shard.bytes[place] ^= 0x10;
        if (place >= index - sizeof(SkippableFrame) && place < index) { // only zstd reads these
            assert_val_tokens(&options, ids, COUNT_OF(ids));
        } else {
            assert_refused(&options, place < sizeof(ShardHeader) ? SHARD " is" : "corrupt in");
        }
    }
    free(shard.bytes);
    tokenizer_destroy(bytes);
}
END_TEST

START_TEST(shards_of_another_tokenizer_or_with_foreign_ids_are_refused) {
    Tokenizer *tokenizer = open_tokenizer(SAMPLES);
    Tokenizer *bytes = open_tokenizer("bytes");
    write_shards(&(ShardPlan){"bytes", bytes, NO_TOKEN, 9}, WIDE_IDS, 2);
    write_shards(&(ShardPlan){"shards", tokenizer, NO_TOKEN, 9}, (int32_t[]){1, 2, 280, 3}, 4);
    DataOptions options = scoring(PATHS("bytes", "shards"), 2);
    assert_refused(&options, SHARD " was made with another tokenizer");
    options = scoring(PATHS("shards"), 2);
    assert_refused(&options, SHARD ": the id 280 at token offset 2");
    options.tokenizer = bytes;
    assert_refused(&options, SHARD " was made with another tokenizer");
    tokenizer_destroy(bytes);
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(shards_cannot_be_read_or_rewritten_while_they_are_being_written) {
    Tokenizer *bytes = open_tokenizer("bytes");
    const ShardPlan plan = {"shards", bytes, NO_TOKEN, 2};
    ShardWriter *writer;
    ShardWriter *second;
    ASSERT_OK(shard_writer_open(&plan, &writer));
    ASSERT_OK(shard_writer_add(writer, (int32_t[]){1, 2, 3}, 3));
    const Paths ways[] = {PATHS("shards"), PATHS("shards/*.zst"), PATHS(SHARD), PATHS(".")};
    for (int64_t i = 0; i < COUNT_OF(ways); i++) {
        const DataOptions options = scoring(ways[i], 1);
        assert_refused(&options, "are incomplete");
    }
    ASSERT_ERROR(shard_writer_open(&plan, &second), STATUS_BAD_INPUT,
                 "another octet is writing into shards");
    ShardTotals totals;
    ck_assert_int_eq(shard_writer_close(writer, STATUS_FAILED, &totals), STATUS_FAILED);
    ck_assert(!path_exists("shards"));
    tokenizer_destroy(bytes);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, llmc_files_bring_their_vocabulary);
    tcase_add_test(tests, damaged_llmc_files_are_refused);
    tcase_add_test(tests, headerless_files_have_the_width_that_the_vocabulary_needs);
    tcase_add_test(tests, a_tokenizer_may_accompany_a_headerless_file);
    tcase_add_test(tests, a_folder_of_token_files_is_read_without_its_other_files);
    tcase_add_test(tests, shards_keep_ids_beyond_16_bits);
    tcase_add_loop_test(tests, shards_read_back_across_frames_and_files, 0, 3);
    tcase_add_test(tests, a_version_1_shard_equals_its_text);
    tcase_add_test(tests, every_changed_or_missing_byte_of_a_shard_is_noticed);
    tcase_add_test(tests, shards_of_another_tokenizer_or_with_foreign_ids_are_refused);
    tcase_add_test(tests, shards_cannot_be_read_or_rewritten_while_they_are_being_written);
}
