// The conformance suite on every instruction set that this machine has.
#include "device/device.h"
#include "selftest/selftest.h"
#include "support/harness.h"

static void assert_passes(const char *isa, int threads, SelftestOptions options) {
    Backend *backend;
    SelftestResult result;
    ASSERT_OK(device_open(&(DeviceChoice){"cpu", isa, threads}, &backend));
    ASSERT_OK(selftest_run(backend, &options, &result));
    ck_assert_msg(result.failed == 0, "%s: %s", backend->description, result.first_failure);
    ck_assert_int_gt(result.passed, 0);
    ck_assert_int_eq(result.skipped, 0);
    backend_close(backend);
}

START_TEST(every_operation_conforms) {
    assert_passes(device_isa_name(_i), 1, (SelftestOptions){.thorough = full_tests()});
}
END_TEST

// The standard sizes stay within one of the CPU's cache blocks.
START_TEST(int8_conforms_past_a_block_with_threads) {
    assert_passes(device_isa_name(_i), 3,
                  (SelftestOptions){"linear/int8/above-blocks", .thorough = true});
}
END_TEST

START_TEST(long_sums_do_not_overflow) {
    assert_passes(device_isa_name(_i), 1, (SelftestOptions){"longer-sum", .thorough = true});
}
END_TEST

void add_tests(TCase *tests) {
    int count = 0;
    while (device_isa_name(count) != NULL) {
        count++;
    }
    tcase_add_loop_test(tests, every_operation_conforms, 0, count);
    tcase_add_loop_test(tests, int8_conforms_past_a_block_with_threads, 0, count);
    tcase_add_loop_test(tests, long_sums_do_not_overflow, 0, count);
}
