#include "emulator/emulator.h"
#include "emulator/examples.h"
#include "support/harness.h"

#include <stdalign.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { POISON = -1 };

static int32_t out[EXAMPLE_THREADS];

static int wrongly_reversed(void) {
    int wrong = 0;
    for (int thread = 0; thread < EXAMPLE_THREADS; thread++) {
        wrong += out[thread] != EXAMPLE_THREADS - 1 - thread;
    }
    return wrong;
}

START_TEST(barriers_and_shuffles_work_in_every_order) {
    emulator_settings.order = (EmulatorOrder)_i;
    example_reverse(out, true);
    ck_assert_int_eq(wrongly_reversed(), 0);
    example_warp_sums(out);
    for (int thread = 0; thread < EXAMPLE_THREADS; thread++) {
        ck_assert_int_eq(out[thread], thread / 32 * 32 * 32 + 31 * 32 / 2);
    }
}
END_TEST

START_TEST(a_missing_barrier_reads_poison) {
    emulator_settings.order = (EmulatorOrder)_i;
    example_reverse(out, true); // leaves the right values behind, for a lax emulator to reuse
    example_reverse(out, false);
    ck_assert_int_eq(wrongly_reversed(), EXAMPLE_THREADS / 2);
    if (_i != EMULATOR_SHUFFLED) {
        ck_assert_int_eq(out[_i == EMULATOR_ASCENDING ? 0 : EXAMPLE_THREADS - 1], POISON);
    }
}
END_TEST

START_TEST(a_copy_arrives_only_when_waited_for) {
    alignas(16) const int32_t in[4 * EXAMPLE_THREADS] = {[4 * 5] = 42};
    example_copy(out, in, true);
    ck_assert_int_eq(out[5], 42);
    example_copy(out, in, false);
    ck_assert_int_eq(out[5], POISON);
}
END_TEST

START_TEST(bank_conflicts_are_counted) {
    const int strides[] = {0, 1, 2, 3, 32};
    const int extra_turns[] = {0, 0, 1, 0, 31};
    const int64_t warps = EXAMPLE_THREADS / 32;
    emulator_settings.count_bank_conflicts = true;
    example_strided_store(strides[_i]);
    ck_assert_int_eq(emulator_counts.shared_accesses, warps);
    ck_assert_int_eq(emulator_counts.bank_conflicts, warps * extra_turns[_i]);
}
END_TEST

static EmulatorLaunch *recorded;

static void record(EmulatorLaunch *launch, cudaStream_t stream) {
    (void)stream;
    recorded = launch;
}

START_TEST(a_recorded_launch_runs_later) {
    emulator_set_submit(record);
    example_reverse(out, true);
    ck_assert_int_eq(emulator_counts.launches, 0);
    size_t count = 0;
    ck_assert_uint_eq(*emulator_argument_words(recorded, &count), (uintptr_t)out);
    ck_assert_uint_eq(count, 1);
    emulator_run(recorded);
    ck_assert_int_eq(wrongly_reversed(), 0);
    emulator_free(recorded);
}
END_TEST

static const char *const COMPLAINTS[MISTAKES] = {
    [MISTAKE_BARRIER_IN_BRANCH] = "divergence",
    [MISTAKE_SHUFFLE_IN_BRANCH] = "divergence",
    [MISTAKE_MISALIGNED_LOAD] = "misaligned",
    [MISTAKE_FORGOTTEN_COPY] = "without waiting",
    [MISTAKE_SHARED_OVERRUN] = "outside shared memory",
    [MISTAKE_EMPTY_GRID] = "grid of 0",
    [MISTAKE_HUGE_BLOCK] = "block of 128 x 9",
    [MISTAKE_SHARED_NOT_ALLOWED] = "is allowed 49152",
};

START_TEST(a_mistake_ends_the_program_with_its_cause) {
    FILE *errors = tmpfile();
    ck_assert_ptr_nonnull(errors);
    const pid_t child = fork();
    if (child == 0) {
        dup2(fileno(errors), STDERR_FILENO);
        example_mistake((Mistake)_i);
        _exit(0);
    }
    int status = 0;
    ck_assert(waitpid(child, &status, 0) == child && status != 0);
    char text[1024] = "";
    ck_assert_int_gt(pread(fileno(errors), text, sizeof text - 1, 0), 0);
    ck_assert_msg(strstr(text, COMPLAINTS[_i]) != NULL, "%s", text);
    fclose(errors);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, barriers_and_shuffles_work_in_every_order, 0, EMULATOR_ORDERS);
    tcase_add_loop_test(tests, a_missing_barrier_reads_poison, 0, EMULATOR_ORDERS);
    tcase_add_test(tests, a_copy_arrives_only_when_waited_for);
    tcase_add_loop_test(tests, bank_conflicts_are_counted, 0, 5);
    tcase_add_test(tests, a_recorded_launch_runs_later);
    tcase_add_loop_test(tests, a_mistake_ends_the_program_with_its_cause, 0, MISTAKES);
}
