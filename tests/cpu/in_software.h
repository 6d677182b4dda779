// Runs an instruction set's kernels on any processor: the shipped source, with its few intrinsics
// supplied by SIMDe. That checks the tile shapes, the packing and VNNI's offset, but not the
// compiler's code. A test includes this, then a file of cpu/isa/ with its set renamed to
// isa_in_software.
#pragma once

#include "cpu/cpu.h"
#include "selftest/selftest.h"
#include "support/harness.h"

#ifdef OCTET_SANITIZE
#define SIMDE_NO_INLINE // or gcc takes minutes over the unrolled tiles
#endif
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>

#define OCTET_SOFTWARE_INTRINSICS

extern const InstructionSet isa_in_software;

START_TEST(the_kernels_conform) {
    Backend *backend;
    ASSERT_OK(cpu_open(&isa_in_software, 2, &backend));
    SelftestResult result;
    ASSERT_OK(selftest_run(backend, &(SelftestOptions){.thorough = full_tests()}, &result));
    ck_assert_msg(result.failed == 0, "%s", result.first_failure);
    ck_assert_int_gt(result.passed, 0);
    backend_close(backend);
}
END_TEST

// NOLINTNEXTLINE(misc-definitions-in-headers): each program includes this once
void add_tests(TCase *tests) {
    tcase_add_test(tests, the_kernels_conform);
}
