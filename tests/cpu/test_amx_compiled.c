// The AMX kernels as they are shipped, which checks the compiler's code and the instructions'
// encodings too. On a processor with AVX-512 BF16 but no AMX, each tile instruction traps, and is
// decoded and given to the software model.
#include "amx_model.h"
#include "selftest/selftest.h"
#include "support/harness.h"
#include "support/kernel_runs.h"

#ifdef __x86_64__
#include <signal.h>
#include <ucontext.h>

extern const InstructionSet isa_amx, isa_avx512;

// What follows the bytes C4 and "0F38" of an instruction's VEX prefix.
typedef struct {
    int prefix; // none, 66, F3 or F2
    int opcode;
    int reg, rm, vvvv;
    char *address; // without the index, which is the stride
    int64_t stride;
    int length;
} Instruction;

static Instruction decode(const uint8_t *code, const greg_t *saved) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                REG_R12, REG_R13, REG_R14, REG_R15};
    model_require(code[0] == 0xc4 && (code[1] & 0x9f) == 0x82 && (code[2] & 0x84) == 0,
                  "not a tile instruction");
    Instruction it = {code[2] & 3,        code[3],    code[4] >> 3 & 7, code[4] & 7,
                      ~code[2] >> 3 & 15, .length = 5};
    const int mode = code[4] >> 6;
    if (mode == 3) {
        return it;
    }
    int base = it.rm;
    if (base == 4) {
        const int sib = code[it.length++];
        const int index = (sib >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
        it.stride = index == 4 ? 0 : saved[names[index]] * (1 << (sib >> 6));
        base = sib & 7;
    }
    model_require(mode == 1 || (mode == 0 && base != 5), "an address that is not decoded here");
    const int offset = mode == 1 ? (int8_t)code[it.length++] : 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    it.address = (char *)saved[names[base | (code[1] & 0x20 ? 0 : 8)]] + offset;
    return it;
}

static void emulate(int signal, siginfo_t *info, void *context) {
    (void)signal;
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    const Instruction it = decode(info->si_addr, saved);
    switch (it.opcode << 4 | it.prefix) {
    case 0x490: it.address != NULL ? model_configure(it.address) : model_release(); break;
    case 0x493: model_zero(it.reg); break;
    case 0x4b1: model_stream(it.reg, it.address, it.stride); break;
    case 0x4b3: model_load(it.reg, it.address, it.stride); break;
    case 0x4b2: model_store(it.reg, it.address, it.stride); break;
    case 0x5e3: model_multiply(model_int8_row, it.reg, it.rm, it.vvvv); break;
    case 0x5c2: model_multiply(model_bf16_row, it.reg, it.rm, it.vvvv); break;
    default: model_require(false, "an instruction that the model lacks");
    }
    saved[REG_RIP] += it.length;
}

static bool has_real_amx(void) {
    return cpu_instruction_set(0) == &isa_amx;
}

static void trap_tile_instructions(void) {
    if (!has_real_amx()) {
        sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO},
                  NULL);
    }
}

static void assert_amx_was_used(void) {
    ck_assert(has_real_amx() || model_multiplications > 0);
}

START_TEST(the_kernels_conform) {
    Backend *backend;
    ASSERT_OK(cpu_open(&isa_amx, 2, &backend));
    SelftestResult result;
    ASSERT_OK(selftest_run(backend, &(SelftestOptions){.thorough = full_tests()}, &result));
    ck_assert_msg(result.failed == 0, "%s", result.first_failure);
    backend_close(backend);
}
END_TEST

// Tokens, in and out: one row, a flat tile after tall ones, several strips, and a ragged depth.
static const int64_t SIZES[][3] = {{1, 576, 192}, {77, 128, 200}, {210, 2112, 70}, {50, 96, 2100}};

START_TEST(int8_linear_layers_equal_vnnis_bit_for_bit) {
    const int64_t *size = SIZES[_i / 2];
    const Recipe recipe = {FORMAT_INT8, FORMAT_INT8,    FORMAT_INT8,
                           FORMAT_INT8, .dither = true, .rotated = _i % 2};
    ck_assert_uint_eq(run_linear(&isa_amx, 2, recipe, size[0], size[1], size[2]).hash,
                      run_linear(&isa_avx512, 2, recipe, size[0], size[1], size[2]).hash);
}
END_TEST

START_TEST(results_do_not_depend_on_the_threads) {
    const Recipe recipe = {FORMAT_BF16, FORMAT_BF16, FORMAT_BF16, FORMAT_BF16};
    ck_assert_uint_eq(run_linear(&isa_amx, 1, recipe, 141, 96, 200).hash,
                      run_linear(&isa_amx, 9, recipe, 141, 96, 200).hash);
    assert_attention_repeats(&isa_amx);
}
END_TEST
#endif

void add_tests(TCase *tests) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bf16")) {
        tcase_add_checked_fixture(tests, trap_tile_instructions, assert_amx_was_used);
        tcase_add_test(tests, the_kernels_conform);
        tcase_add_loop_test(tests, int8_linear_layers_equal_vnnis_bit_for_bit, 0,
                            2 * sizeof SIZES / sizeof *SIZES);
        tcase_add_test(tests, results_do_not_depend_on_the_threads);
        return;
    }
#endif
    (void)tests;
    report_skip("the compiled AMX kernels need AVX-512 BF16");
}
