// What a model makes of the settings that depend on its architecture.
#include "base/size.h"
#include "device/device.h"
#include "gpt/model.h"
#include "support/example_model.h"
#include "support/harness.h"

static Format attention_chosen(const Family *family, int asked) {
    Backend *backend;
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cpu"}, &backend));
    backend->default_attention = FORMAT_E4M3; // as on an RTX 4090
    PrecisionChoice choice = precision_choice(PRECISION_AUTO, asked);
    Precision precision;
    ASSERT_OK(model_resolve_precision(backend, family, &choice, &precision));
    backend_close(backend);
    return precision.attention;
}

START_TEST(a_llama_has_fp8_attention_only_when_asked) {
    ck_assert_int_eq(attention_chosen(&tscale_family, PRECISION_AUTO), FORMAT_E4M3);
    ck_assert_int_eq(attention_chosen(&llama_family, PRECISION_AUTO), FORMAT_BF16);
    ck_assert_int_eq(attention_chosen(&llama_family, FORMAT_E4M3), FORMAT_E4M3);
}
END_TEST

static ParameterList four_layers(void) {
    ModelShape shape = example_tscale("e128d4");
    shape.vocab = 10;
    ParameterList list;
    ASSERT_OK(parameters_create(&shape, &list));
    return list;
}

START_TEST(freezing_takes_names_layers_and_ranges) {
    ParameterList list = four_layers();
    ASSERT_OK(parameters_freeze(&list, " Embed,0 - 1, 3"));
    int64_t trained = 0;
    for (const Parameter *item = list.items; item < list.items + list.count; item++) {
        ck_assert_int_eq(item->trained, item->layer == 2 || item == list.head);
        trained += item->trained ? item->rows * item->cols : 0;
    }
    ck_assert_int_eq(list.trained, trained);
    parameters_destroy(&list);
}
END_TEST

static const char *const BAD_LISTS[] = {"4", "2-1", "0,", "-1", "embedding", "0 1", "1-", ""};

START_TEST(a_bad_list_is_refused_with_an_example) {
    ParameterList list = four_layers();
    ASSERT_ERROR(parameters_freeze(&list, BAD_LISTS[_i]), STATUS_BAD_INPUT, "layers from 0 to 3");
    parameters_destroy(&list);
}
END_TEST

START_TEST(freezing_everything_is_refused) {
    ParameterList list = four_layers();
    ASSERT_ERROR(parameters_freeze(&list, "embed, 0-3, head"), STATUS_BAD_INPUT,
                 "nothing to train");
    parameters_destroy(&list);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_llama_has_fp8_attention_only_when_asked);
    tcase_add_test(tests, freezing_takes_names_layers_and_ranges);
    tcase_add_loop_test(tests, a_bad_list_is_refused_with_an_example, 0, COUNT_OF(BAD_LISTS));
    tcase_add_test(tests, freezing_everything_is_refused);
}
