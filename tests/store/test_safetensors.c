#include "base/size.h"
#include "store/safetensors.h"
#include "support/harness.h"

#include <fcntl.h>
#include <unistd.h>
#include <utime.h>

static const char PATH[] = "file.safetensors";

static void write_file(const char *header, const void *body, size_t body_bytes) {
    const uint64_t length = strlen(header);
    AtomicFile file;
    ASSERT_OK(atomic_file_open(PATH, &file));
    ASSERT_OK(atomic_file_write(&file, &length, sizeof length));
    ASSERT_OK(atomic_file_write(&file, header, length));
    ASSERT_OK(atomic_file_close(&file, atomic_file_write(&file, body, body_bytes)));
}

START_TEST(narrow_formats_are_read_from_any_alignment) {
    write_file("{\"i\":{\"dtype\":\"I8\",\"shape\":[1],\"data_offsets\":[0,1]},"
               "\"b\":{\"dtype\":\"BF16\",\"shape\":[1,2],\"data_offsets\":[1,5]},"
               "\"h\":{\"dtype\":\"F16\",\"shape\":[],\"data_offsets\":[5,7]}}",
               "\xfd\x80\x3f\x40\xc0\x00\x38", 7);
    const struct {
        const char *name;
        int64_t index;
        float value;
    } cases[] = {{"i", 0, -3}, {"b", 0, 1}, {"b", 1, -3}, {"h", 0, 0.5F}};
    Safetensors *file;
    const StoredTensor *tensor;
    ASSERT_OK(safetensors_open(PATH, &file));
    for (int i = 0; i < COUNT_OF(cases); i++) {
        float value;
        ASSERT_OK(safetensors_find(file, cases[i].name, &tensor));
        ASSERT_OK(stored_tensor_read(tensor, cases[i].index, 1, &value));
        ck_assert_float_eq(value, cases[i].value);
    }
    ASSERT_ERROR(safetensors_find(file, "x", &tensor), STATUS_BAD_INPUT, "has no tensor x");
    ASSERT_ERROR(safetensors_find_shaped(file, "b", 2, 1, &tensor), STATUS_BAD_INPUT, "[2, 1]");
    ASSERT_ERROR(safetensors_find_shaped(file, "b", 0, 2, &tensor), STATUS_BAD_INPUT, "[2]");
    safetensors_close(file);
}
END_TEST

#define ENTRY(dtype, shape, offsets)                                                               \
    "{\"t\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}}"

static const struct {
    const char *header, *complaint;
} BAD_HEADERS[] = {
    {"{\"t\":", "not valid JSON"},
    {"[]", "not a JSON object"},
    {"{\"t\":{},\"t\":{}}", "duplicate"},
    {"{\"t\":7}", "tensor t: it lacks"},
    {ENTRY("F64", "[1]", "[0,8]"), "F64 is not supported"},
    {ENTRY("F32", "[3]", "[0,12]"), "cut short"},
    {ENTRY("F32", "[2]", "[0,4]"), "do not match"},
    {ENTRY("F32", "[1]", "[-4,0]"), "do not match"},
    {ENTRY("F32", "[4611686018427387904]", "[0,0]"), "do not match"},
    {ENTRY("F32", "[4294967296,4294967296]", "[0,0]"), "impossible"},
    {ENTRY("F32", "[-1,-1]", "[0,4]"), "impossible"},
    {ENTRY("F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]"), "at most 8"},
};

START_TEST(a_bad_header_is_refused) {
    Safetensors *file;
    write_file(BAD_HEADERS[_i].header, "12345678", 8);
    ASSERT_ERROR(safetensors_open(PATH, &file), STATUS_BAD_INPUT, BAD_HEADERS[_i].complaint);
    ck_assert_ptr_nonnull(strstr(error_message(), PATH));
}
END_TEST

START_TEST(a_written_file_opens_whole_and_never_in_part) {
    const float values[] = {1, 2, 3, 4, 5, 6};
    AtomicFile out;
    ASSERT_OK(atomic_file_open("whole", &out));
    ASSERT_OK(safetensors_write_header(&out, &(StoredTensor){"w", .rank = 2, .shape = {2, 3}}, 1));
    ASSERT_OK(atomic_file_close(&out, atomic_file_write(&out, values, sizeof values)));

    Safetensors *file;
    const StoredTensor *tensor;
    ASSERT_OK(safetensors_open("whole", &file));
    ASSERT_OK(safetensors_find_shaped(file, "w", 2, 3, &tensor));
    float read[COUNT_OF(values)];
    ASSERT_OK(stored_tensor_read(tensor, 0, tensor->count, read));
    for (int i = 0; i < COUNT_OF(values); i++) {
        ck_assert_float_eq(read[i], values[i]);
    }
    ck_assert_int_eq(tensor->offset % 8, 0);
    safetensors_close(file);

    MappedFile whole;
    ASSERT_OK(file_map("whole", &whole));
    for (size_t size = 0; size < whole.size; size += 3) {
        ASSERT_OK(file_write(PATH, whole.bytes, size));
        ASSERT_ERROR(safetensors_open(PATH, &file), STATUS_BAD_INPUT, "cut short");
    }
    file_unmap(&whole);
}
END_TEST

static void write_one(const char *path, float value) {
    AtomicFile out;
    ASSERT_OK(atomic_file_open(path, &out));
    ASSERT_OK(safetensors_write_header(&out, &(StoredTensor){"w", .rank = 1, .shape = {1}}, 1));
    ASSERT_OK(atomic_file_close(&out, atomic_file_write(&out, &value, sizeof value)));
}

START_TEST(an_open_file_outlasts_its_replacement_but_refuses_a_change_in_place) {
    Safetensors *file;
    const StoredTensor *tensor;
    float value;
    write_one(PATH, 1);
    ck_assert_int_eq(utime(PATH, &(struct utimbuf){1000, 1000}), 0);
    ck_assert_int_eq(link(PATH, "same"), 0);
    ASSERT_OK(safetensors_open(PATH, &file));
    ASSERT_OK(safetensors_find(file, "w", &tensor));
    write_one(PATH, 2);
    ASSERT_OK(stored_tensor_read(tensor, 0, 1, &value));
    ck_assert_float_eq(value, 1);

    const int descriptor = open("same", O_WRONLY);
    ck_assert_int_eq(pwrite(descriptor, &(float){3}, sizeof value, tensor->offset), sizeof value);
    close(descriptor);
    ASSERT_ERROR(stored_tensor_read(tensor, 0, 1, &value), STATUS_BAD_INPUT, "was changed while");
    safetensors_close(file);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, an_open_file_outlasts_its_replacement_but_refuses_a_change_in_place);
    tcase_add_test(tests, narrow_formats_are_read_from_any_alignment);
    tcase_add_loop_test(tests, a_bad_header_is_refused, 0, COUNT_OF(BAD_HEADERS));
    tcase_add_test(tests, a_written_file_opens_whole_and_never_in_part);
}
