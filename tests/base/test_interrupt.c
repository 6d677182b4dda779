#include "base/interrupt.h"

#include "base/size.h"
#include "support/harness.h"

#include <signal.h>
#include <time.h>

static void raise_after_any_echo(int number) {
    nanosleep(&(struct timespec){.tv_nsec = 60000000}, NULL);
    raise(number);
}

static const int REPEATING[] = {SIGHUP, SIGXCPU};

// A closed terminal sends two, a logout adds SIGTERM, and SIGXCPU comes every second.
START_TEST(a_notice_never_cuts_a_save_short) {
    signal(REPEATING[_i], SIG_DFL);
    interrupt_catch();
    raise(REPEATING[_i]);
    raise_after_any_echo(REPEATING[_i]);
    raise_after_any_echo(SIGTERM);
    raise_after_any_echo(REPEATING[_i]);
    ck_assert_int_eq(interrupt_signal(), REPEATING[_i]);
}
END_TEST

START_TEST(a_second_request_ends_the_process_after_a_notice_too) {
    interrupt_catch();
    raise(SIGUSR1);
    raise(SIGINT);
    raise_after_any_echo(SIGINT);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_notice_never_cuts_a_save_short, 0, COUNT_OF(REPEATING));
    tcase_add_test_raise_signal(tests, a_second_request_ends_the_process_after_a_notice_too,
                                SIGINT);
}
